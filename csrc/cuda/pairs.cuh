// The kernel of pairwise_loss. A warp keeps one strip of kTile columns, whose biases and column
// sums stay in its registers, and takes every so many rows of it.
#pragma once

#include "core/pairs.h"
#include "cuda/sums.cuh"
#include "cuda/terms.cuh"

namespace fgan::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads, kIsFloat<T> ? 2 : 1)
    pairs_kernel(const __grid_constant__ Job<T> job, const __grid_constant__ PairTile<T> tile,
                 int groups, PairSums<double>* block_sums) {
  const int warp = blockIdx.x * kWarpsPerBlock + threadIdx.x / kWarp;
  const int group = warp % groups, strip = warp / groups * kTile;
  const Layout layout = Layout::for_logits_of(size_of(tile.dtype));
  const int start = layout.start(threadIdx.x % kWarp), first = strip + start;
  const auto holds = [&](int slot) { return first + layout.step(slot) < tile.columns; };
  const T scale = tile.scale ? *tile.scale : 1;
  T bias[kPerLane] = {}, column_sums[kPerLane] = {};
  FGAN_UNROLL(kPerLane)
  for (int i = 0; i < kPerLane; ++i) {
    const int64_t at = tile.bias_by_column ? tile.first_column + first + layout.step(i) : 0;
    if (tile.bias && holds(i)) bias[i] = tile.bias[at];
  }

  PairSums<LaneSum<T>> sums{};
  FGAN_UNROLL(1)
  for (int row = group; row < tile.rows && holds(0); row += groups) {
    // Calls whole(packets, data) where the lane's elements move as packets, else each(codec,
    // element, slot).
    const auto access = [&](auto whole, auto each) {
      visit(tile.dtype, [&]<class Codec>(Codec codec) {
        if constexpr (kHolds<Codec, T>) {
          auto* data =
              static_cast<typename Codec::Stored*>(tile.scores) + (row * tile.columns + first);
          if (holds(kPerLane - 1) && Packets<Codec>::fit(data, layout))
            return whole(Packets<Codec>{}, data);
          FGAN_UNROLL(kPerLane)
          for (int i = 0; i < kPerLane; ++i) {
            if (holds(i)) each(codec, data[layout.step(i)], i);
          }
        }
      });
    };
    T scores[kPerLane] = {}, slopes[kPerLane] = {}, no_labels[kPerLane] = {};
    access(
        [&](auto packets, auto* data) {
          packets.load(data, layout);
          if (row + groups < tile.rows) prefetch(data + groups * tile.columns);
          packets.decode(scores);
        },
        [&](auto codec, auto stored, int i) { scores[i] = T(codec.decode(stored)); });
    unsigned held = 0, positive = 0;
    FGAN_UNROLL(kPerLane)
    for (int i = 0; i < kPerLane; ++i) held |= unsigned{holds(i)} << i;
    tile.positives.in_row(tile.first_row + row, tile.first_column + strip, kTile, [&](int column) {
      FGAN_UNROLL(kPerLane)
      for (int i = 0; i < kPerLane; ++i)
        positive |= unsigned{column == start + layout.step(i)} << i;
    });

    FGAN_UNROLL(1)
    for (int side = 1; side >= 0; --side) {
      const unsigned slots = held & (side == 0 ? positive : ~positive);
      if (slots == 0) continue;
      T logits[kPerLane];
      FGAN_UNROLL(kPerLane)
      for (int i = 0; i < kPerLane; ++i) logits[i] = mul_add(scores[i], scale, bias[i]);
      ValueAndSlope<T> y[kPerLane] = {};
      apply_term<kValueAndSlope>(job.terms[side], logits, no_labels, y);
      const T gain = tile.gain(side);
      T values[kPerLane];
      FGAN_UNROLL(kPerLane)
      for (int i = 0; i < kPerLane; ++i) {
        values[i] = slots >> i & 1 ? y[i].value : T(0);
        if constexpr (!kIsFloat<T>) {
          if (tile.dtype != Dtype::kFloat64) values[i] = overflow_as_float(values[i]);
        }
        if (slots >> i & 1) slopes[i] = y[i].slope * gain;
      }
      side == 0 ? sums.terms[0].add(values) : sums.terms[1].add(values);
    }
    if (!tile.wants_slopes) continue;

    FGAN_UNROLL(kPerLane)
    for (int i = 0; i < kPerLane; ++i) column_sums[i] += slopes[i], scores[i] *= slopes[i];
    if (tile.wants_of_scale) sums.of_scale.add(scores);
    if (tile.wants_of_bias) sums.of_bias.add(slopes);
    FGAN_UNROLL(kPerLane)
    for (T& slope : slopes) slope *= scale;
    access(
        [&](auto packets, auto* data) {
          packets.encode(slopes);
          packets.store(data, layout);
        },
        [&](auto codec, auto& stored, int i) { stored = codec.encode(slopes[i]); });
  }
  FGAN_UNROLL(kPerLane)
  for (int i = 0; i < kPerLane; ++i) {
    const int at = group * tile.columns + first + layout.step(i);
    if (tile.column_sums && holds(i)) tile.column_sums[at] = column_sums[i];
  }

  constexpr int kSums = sizeof(sums) / sizeof(LaneSum<T>);
  __shared__ LaneSum<T> of_warp[kWarpsPerBlock][kSums];
  const auto hand_on = [&](int which, LaneSum<T> sum) {
    sum_across_warp(sum);
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp][which] = sum;
  };
  hand_on(0, sums.terms[0]), hand_on(1, sums.terms[1]);
  hand_on(2, sums.of_scale), hand_on(3, sums.of_bias);
  __syncthreads();
  if (threadIdx.x >= kSums) return;
  double& total = reinterpret_cast<double*>(block_sums + blockIdx.x)[threadIdx.x];
  FGAN_UNROLL(1)
  for (int w = 0; w < kWarpsPerBlock; ++w) total += of_warp[w][threadIdx.x].widened().value();
}

}  // namespace fgan::cuda
