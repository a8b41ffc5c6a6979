// The CPU kernels, one table for each instruction set. Each works on one tile, on one thread.
#pragma once

#include "core/pairs.h"
#include "core/totals.h"

namespace fgan::cpu {

template <class T>
struct KernelsOf {
  // out[i] = upstream[i] weight[i] term^(order)(logits[i]) / divisor, for i in [begin, end).
  void (*map)(const Job<T>&, int order, const Segment&, int64_t begin, int64_t end);
  // If the segment has an output, this also writes weight[i] term'(logits[i]) there.
  Tally (*sum)(const Job<T>&, bool stats, const Segment&, int64_t begin, int64_t end);
  // `positives` is as from positive_offsets.
  void (*pairs)(const Job<T>&, const PairTile<T>&, std::span<const int> positives, PairSums<Sum>&);
};

struct Kernels : KernelsOf<float>, KernelsOf<double> {
  const char* name;
};

extern const Kernels portable, avx2, avx512;

}  // namespace fgan::cpu
