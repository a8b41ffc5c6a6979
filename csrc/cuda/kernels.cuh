// The kernels. One launch serves up to kBatch tensors of any dtype and layout, under either term.
// The shape and the dtype are chosen by branches that the whole warp takes alike.
#pragma once

#include "core/totals.h"
#include "cuda/tile.cuh"

namespace fgan::cuda {

inline constexpr int kThreads = 256, kWarpsPerBlock = kThreads / kWarp;
// Leaves 80 registers a thread; at 64 some spill.
inline constexpr int kBlocksPerMultiprocessor = 3;
inline constexpr int kBatch = 16;

// Passed by value, so a launch copies nothing to the device first.
template <class T>
struct Batch {
  Job<T> job;
  Segment segments[kBatch];
  int lead[kBatch];  // the warp that takes each segment's first tile
  int count;
};

static_assert(sizeof(Batch<double>) + sizeof(Results) + sizeof(void*) <= 4096,
              "the limit on kernel parameters before CUDA 12.1");

// y[i] = f(v[i])
template <int Unroll, class T, class F>
__device__ __forceinline__ void transform(T (&v)[kPerLane], T (&y)[kPerLane], F f) {
  FGAN_UNROLL(Unroll)
  for (int round = 0; round < kPerLane; ++round) {
    shift_in(y, f(v[0]));
    shift_in(v, v[0]);
  }
}

template <int Order, class T>
__device__ __forceinline__ void apply_term(const Term<T>& term, T (&v)[kPerLane],
                                           T (&y)[kPerLane]) {
  if constexpr (!kIsFloat<T>) {
    if (term.form == Form::kComposed) {
      return transform<1>(v, y, [&](T x) { return composed<Order>(term, x); });
    }
  }
  T real[kPerLane] = {};
  FGAN_UNROLL(1)
  for (int part = 0;; ++part) {
    Shapes::visit(part == 0 ? term.first : term.second, [&]<class Shape>(const Shape& shape) {
      constexpr bool kHot = kIsFloat<T> && Order < 2 && !Shape::kCostly;
      transform<kHot ? kPerLane : 1>(v, y, [&](T x) { return derivative<Order>(shape(x)); });
    });
    if (term.form == Form::kSingle) return;
    if (part == 1) break;
    FGAN_UNROLL(kPerLane)
    for (int i = 0; i < kPerLane; ++i) real[i] = y[i];
  }
  FGAN_UNROLL(kPerLane)
  for (int i = 0; i < kPerLane; ++i) y[i] = blend(v[i], real[i], y[i]);
}

// This warp's tiles of one segment: first, first + stride, ... below end.
struct Deal {
  int64_t first, end;
  int stride;

  template <class T>
  __device__ __forceinline__ Deal(const Batch<T>& batch, int s)
      : end(Partition{batch.segments[s].size, kTile}.tiles()), stride(gridDim.x * kWarpsPerBlock) {
    first = first_tile_of(blockIdx.x * kWarpsPerBlock + threadIdx.x / kWarp, batch.lead[s], stride);
  }

  __device__ __forceinline__ int64_t ahead() const { return int64_t{stride} * kTile; }
};

// The tight loop, free of branches: consume(y, index of the lane's first element) for each of the
// warp's whole tiles, with the next tile's loads in flight and the one after on its way to L2.
template <int Order, class Codec, class Shape, class Consume>
__device__ __forceinline__ void stream(const Segment& segment, const Shape shape, Deal& deal,
                                       Consume consume) {
  const int64_t whole = segment.size / kTile, ahead = deal.ahead();
  if (deal.first >= whole) return;
  int rounds = int(ceil_div(whole - deal.first, deal.stride));
  int64_t index = Lane(segment, deal.first).first;
  deal.first += int64_t{rounds} * deal.stride;
  const auto* data = static_cast<const typename Codec::Stored*>(segment.logits.data);
  Packets<Codec> packets;
  packets.load(data + index);
  FGAN_UNROLL(1)
  for (; rounds > 0; --rounds, index += ahead) {
    float v[kPerLane], y[kPerLane] = {};
    packets.decode(v);
    if (rounds > 1) packets.load(data + index + ahead);
    if (rounds > 2) packets.request(data + index + 2 * ahead);
    transform<kPerLane>(v, y, [&](float x) { return derivative<Order>(shape(x)); });
    consume(y, index);
  }
}

// The usual case is one shape of dense, aligned, unweighted logits. There this calls
// run(codec, shape), so that neither is chosen again for each tile.
template <int Order, class T, class Run>
__device__ __forceinline__ void if_usual(const Segment& segment, const Term<T>& term, Run run) {
  if constexpr (kIsFloat<T> && Order < 2) {
    if (term.form != Form::kSingle || segment.logits.access != Access::kDense ||
        segment.weight.access != Access::kAbsent) {
      return;
    }
    visit(segment.logits.dtype, [&]<class Codec>(Codec codec) {
      if constexpr (sizeof(typename Codec::Stored) == 2 || sizeof(typename Codec::Stored) == 4) {
        if (!Packets<Codec>::fit(segment.logits.data)) return;
        Shapes::visit(term.first, [&]<class Shape>(const Shape& shape) {
          if constexpr (!kIsRare<Shape>) run(codec, shape);
        });
      }
    });
  }
}

template <int Order, class Codec, class Shape>
__device__ __forceinline__ void stream_map(const Segment& segment, const Shape& shape, float gain,
                                           Deal& deal) {
  // Values are float32, and gradients have their logits' dtype.
  using Out = std::conditional_t<Order == 0, Plain<float>, Codec>;
  if (segment.out_dtype != (Order == 0 ? Dtype::kFloat32 : segment.logits.dtype) ||
      !Packets<Out>::fit(segment.out)) {
    return;
  }
  auto* out = static_cast<typename Out::Stored*>(segment.out);
  stream<Order, Codec>(segment, shape, deal, [&](float (&y)[kPerLane], int64_t index) {
    FGAN_UNROLL(kPerLane)
    for (float& x : y) x *= gain;
    Packets<Out> packets;
    packets.encode(y);
    packets.store(out + index);
  });
}

template <int Order, class T>
__global__ void __launch_bounds__(kThreads, kIsFloat<T> ? kBlocksPerMultiprocessor : 1)
    map_kernel(const __grid_constant__ Batch<T> batch) {
  FGAN_UNROLL(1)
  for (int s = 0; s < batch.count; ++s) {
    const Segment& segment = batch.segments[s];
    const Term<T>& term = batch.job.terms[segment.side];
    Deal deal(batch, s);
    if (deal.first >= deal.end) continue;
    const bool constant = segment.upstream.access == Access::kConstant;
    const Scaling<T> scaling(segment, constant ? read<T>(segment.upstream, 0) : T(1));
    if (!scaling.per_element) {
      if_usual<Order>(segment, term, [&]<class Codec>(Codec, const auto& shape) {
        stream_map<Order, Codec>(segment, shape, float(scaling.gain), deal);
      });
    }

    FGAN_UNROLL(1)
    for (int64_t tile = deal.first; tile < deal.end; tile += deal.stride) {
      const Lane lane(segment, tile);
      T v[kPerLane] = {}, y[kPerLane] = {};
      lane.load(segment.logits, deal.ahead(), v);
      apply_term<Order>(term, v, y);
      if (scaling.per_element) {
        T upstream[kPerLane] = {};
        lane.load(segment.upstream, deal.ahead(), upstream);
        FGAN_UNROLL(kPerLane)
        for (int i = 0; i < kPerLane; ++i) y[i] *= upstream[i];
      }
      if (segment.weight.access == Access::kAbsent) {
        FGAN_UNROLL(kPerLane)
        for (T& x : y) x *= scaling.gain;
      } else {
        T weight[kPerLane] = {};
        lane.load(segment.weight, deal.ahead(), weight);
        FGAN_UNROLL(kPerLane)
        for (int i = 0; i < kPerLane; ++i) y[i] = weigh(y[i], weight[i], scaling.gain);
      }
      lane.store(y);
    }
  }
}

// Adds a lane's values by a tree (1.5 eps). Floats stay in float, since most GPUs are slow in
// double, unless that overflows.
template <class T>
__device__ __forceinline__ void accumulate(Sum& sum, const T (&x)[kPerLane]) {
  static_assert(kPerLane == 8);
  const auto tree = [&](T scale) {
    return ((x[0] * scale + x[1] * scale) + (x[2] * scale + x[3] * scale)) +
           ((x[4] * scale + x[5] * scale) + (x[6] * scale + x[7] * scale));
  };
  const T total = tree(1);
  if constexpr (!kIsFloat<T>) {
    sum.add(total);
  } else if (is_finite(total)) {
    sum.hi += double(total);
  } else {
    sum.hi += 16 * double(tree(0.0625f));
  }
}

template <int Channels>
__device__ __forceinline__ void sum_across_warp(Totals<Channels>& totals) {
  FGAN_UNROLL(1)
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    FGAN_UNROLL(Channels)
    for (Sum& sum : totals.channel) {
      sum.add(
          Sum{__shfl_down_sync(~0u, sum.hi, distance), __shfl_down_sync(~0u, sum.lo, distance)});
    }
  }
}

// Thread 0 gets the result.
template <int Channels>
__device__ __forceinline__ void sum_across_block(Totals<Channels>& totals) {
  __shared__ Totals<Channels> of_warp[kWarpsPerBlock];
  sum_across_warp(totals);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = totals;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  totals = threadIdx.x < kWarpsPerBlock ? of_warp[threadIdx.x] : Totals<Channels>{};
  sum_across_warp(totals);
}

// Writes one partial for each block, or with no `partials` the results themselves.
template <int Channels, class T>
__global__ void __launch_bounds__(kThreads,
                                  kIsFloat<T>&& Channels == 1 ? kBlocksPerMultiprocessor : 1)
    sum_kernel(const __grid_constant__ Batch<T> batch, Totals<Channels>* partials,
               const __grid_constant__ Results results) {
  Totals<Channels> totals{};
  FGAN_UNROLL(1)
  for (int s = 0; s < batch.count; ++s) {
    const Segment& segment = batch.segments[s];
    const Term<T>& term = batch.job.terms[segment.side];
    Deal deal(batch, s);
    if (deal.first >= deal.end) continue;
    Tally tally{};
    if constexpr (Channels == 1) {
      if_usual<0>(segment, term, [&]<class Codec>(Codec, const auto& shape) {
        stream<0, Codec>(segment, shape, deal,
                         [&](const auto& y, int64_t) { accumulate(tally.terms, y); });
      });
    }

    FGAN_UNROLL(1)
    for (int64_t tile = deal.first; tile < deal.end; tile += deal.stride) {
      const Lane lane(segment, tile);
      T v[kPerLane] = {}, y[kPerLane] = {};
      lane.load(segment.logits, deal.ahead(), v);
      apply_term<0>(term, v, y);
      if constexpr (!kIsFloat<T>) {
        FGAN_UNROLL(kPerLane)
        for (T& x : y) x = segment.logits.dtype == Dtype::kFloat64 ? x : overflow_as_float(x);
      }
      if constexpr (Channels > 1) {
        accumulate(tally.logits, v);
        int correct = 0;
        FGAN_UNROLL(kPerLane)
        for (int i = 0; i < kPerLane; ++i) {
          correct += lane.holds(i) && (v[i] > batch.job.threshold) == (segment.side == 0);
        }
        tally.correct.hi += correct;
      } else if (segment.weight.access != Access::kAbsent) {
        T weight[kPerLane] = {};
        lane.load(segment.weight, deal.ahead(), weight);
        FGAN_UNROLL(kPerLane)
        for (int i = 0; i < kPerLane; ++i) y[i] = weigh(y[i], weight[i], T(1));
      }
      if (!lane.full()) {
        FGAN_UNROLL(kPerLane)
        for (int i = 0; i < kPerLane; ++i) y[i] = lane.holds(i) ? y[i] : T(0);
      }
      accumulate(tally.terms, y);
    }
    totals.add(segment, tally);
  }
  sum_across_block(totals);
  if (threadIdx.x != 0) return;
  if (partials) {
    partials[blockIdx.x] = totals;
  } else {
    totals.write(results);
  }
}

// T only gives each compilation of launch.cu a kernel of its own.
template <int Channels, class T>
__global__ void __launch_bounds__(kThreads)
    finish_kernel(const Totals<Channels>* partials, int64_t count,
                  const __grid_constant__ Results results) {
  Totals<Channels> totals{};
  for (int64_t i = threadIdx.x; i < count; i += kThreads) totals.add(partials[i]);
  sum_across_block(totals);
  if (threadIdx.x == 0) totals.write(results);
}

}  // namespace fgan::cuda
