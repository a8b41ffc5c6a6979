// Sums within a lane and across a warp. Most GPUs run double at 1/32 or 1/64 of float's rate, so
// floats are summed in pairs of floats, and widened once a block.
#pragma once

#include "core/totals.h"
#include "cuda/tile.cuh"

namespace fgan::cuda {

// 1.5 eps
template <class T>
__device__ __forceinline__ T tree(const T (&x)[kPerLane], T scale = 1) {
  static_assert(kPerLane == 8);
  return ((x[0] * scale + x[1] * scale) + (x[2] * scale + x[3] * scale)) +
         ((x[4] * scale + x[5] * scale) + (x[6] * scale + x[7] * scale));
}

template <class T>
struct LaneSum {
  Sum sum;

  __device__ __forceinline__ void add(const T (&x)[kPerLane]) { sum.add(tree(x)); }
  __device__ __forceinline__ Sum widened() const { return sum; }
};

// Large terms are summed apart and scaled down, so that the mean of finite terms is finite.
template <>
struct LaneSum<float> {
  static constexpr float kLarge = 0x1p64f;
  SumOf<float> small, large;

  __device__ __forceinline__ void add(const float (&x)[kPerLane]) {
    const float total = tree(x);
    if (magnitude(total) < kLarge) {
      small.add(total);
    } else {
      large.add(tree(x, 1 / kLarge));
    }
  }

  __device__ __forceinline__ PlainSum widened() const {
    const double rest = double(small.hi) + double(small.lo);
    const double scaled = double(large.hi) + double(is_finite(large.lo) ? large.lo : 0);
    return {mul_add(scaled, kLarge, rest)};
  }
};

// What a block hands on.
template <int Channels, class T>
using Partial = Totals<Channels, std::conditional_t<kIsFloat<T>, PlainSum, Sum>>;

// Adds the sum of the lane `distance` further on.
template <class T>
__device__ __forceinline__ void add_from(SumOf<T>& sum, int distance) {
  sum.add({__shfl_down_sync(~0u, sum.hi, distance), __shfl_down_sync(~0u, sum.lo, distance)});
}

__device__ __forceinline__ void add_from(PlainSum& sum, int distance) {
  sum.total += __shfl_down_sync(~0u, sum.total, distance);
}

template <class T>
__device__ __forceinline__ void add_from(LaneSum<T>& lane, int distance) {
  if constexpr (kIsFloat<T>) {
    add_from(lane.small, distance), add_from(lane.large, distance);
  } else {
    add_from(lane.sum, distance);
  }
}

template <int Channels, class S>
__device__ __forceinline__ void add_from(Totals<Channels, S>& totals, int distance) {
  FGAN_UNROLL(Channels)
  for (S& sum : totals.channel) add_from(sum, distance);
}

// Lane 0 gets the result.
template <class S>
__device__ __forceinline__ void sum_across_warp(S& sum) {
  FGAN_UNROLL(1)
  for (int distance = kWarp / 2; distance > 0; distance /= 2) add_from(sum, distance);
}

}  // namespace fgan::cuda
