// The tight loops, for the usual case: one shape of dense, aligned floats or halves.
#pragma once

#include "core/term.h"
#include "cuda/tile.cuh"

namespace fgan::cuda {

// Loads land in a ring of shared memory, of which each thread has its own column. Even where the
// compiler sinks a load below the arithmetic, earlier ones are then in flight: at least 32 KiB on a
// multiprocessor, where an H100 needs about 15.
inline constexpr int kRingWords = 6;

__device__ __forceinline__ uint4& ring(int word) {
  __shared__ uint4 words[kRingWords][kThreads];
  return words[word][threadIdx.x];
}

template <class Codec>
inline constexpr bool kAdjacent = Layout::for_logits_of(sizeof(typename Codec::Stored)).adjacent;

// consume(the lane's elements) for `rounds` whole tiles, which lie `ahead` elements apart.
template <class Codec, class Consume>
__device__ __forceinline__ void stream(const typename Codec::Stored* next, int64_t ahead,
                                       int rounds, Consume consume) {
  constexpr Layout layout{kAdjacent<Codec>};
  constexpr int kWords = sizeof(Packets<Codec>) / sizeof(uint4), kDepth = kRingWords / kWords;
  const auto request = [&](int at, bool exists) {
    FGAN_UNROLL(kWords)
    for (int w = 0; w < kWords; ++w) {
      if (exists) __pipeline_memcpy_async(&ring(at + w), next + layout.step(w * kPacket), 16);
    }
    __pipeline_commit();
    next += ahead;
  };
  FGAN_UNROLL(kDepth)
  for (int round = 0; round < kDepth; ++round) request(round * kWords, round < rounds);
  FGAN_UNROLL(1)
  for (int at = 0; rounds > 0; --rounds, at = at + kWords == kRingWords ? 0 : at + kWords) {
    __pipeline_wait_prior(kDepth - 1);
    uint4 words[kWords];
    FGAN_UNROLL(kWords)
    for (int w = 0; w < kWords; ++w) words[w] = ring(at + w);
    request(at, rounds > kDepth);
    float v[kPerLane];
    reinterpret<Packets<Codec>>(words).decode(v);
    consume(v);
  }
}

// In the usual case this calls run(codec, shape), so that neither is chosen again for each tile.
template <class T, class Run>
__device__ __forceinline__ void if_usual(const Term<T>& term, Dtype dtype, const void* data,
                                         Run run) {
  if constexpr (kIsFloat<T>) {
    if (term.form != Form::kSingle || term.shift != 0) return;
    visit(dtype, [&]<class Codec>(Codec codec) {
      if constexpr (kHolds<Codec, float>) {
        if (!Packets<Codec>::fit(data, {kAdjacent<Codec>})) return;
        Shapes::visit(term.parts[0], [&]<class Shape>(const Shape shape) {
          if constexpr (!kIsRare<Shape> && !kTakesLabel<Shape>) run(codec, shape);
        });
      }
    });
  }
}

}  // namespace fgan::cuda
