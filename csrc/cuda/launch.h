// The CUDA entry points. They enqueue work on a stream and never wait for it.
#pragma once

#include "core/totals.h"

namespace fgan::cuda {

struct Queue {
  void* stream;  // a cudaStream_t
  int multiprocessors;
};

template <class T>
struct Launcher {
  Queue queue;

  // out = upstream weight term^(order)(logits) / divisor, for each segment.
  void map(const Job<T>& job, int order, std::span<const Segment> segments) const;

  // The device memory that sum() needs; none when one block does all the work.
  size_t scratch_bytes(const Job<T>& job, std::span<const Segment> segments) const;

  void sum(const Job<T>& job, bool stats, std::span<const Segment> segments, const Results& results,
           void* scratch) const;
};

}  // namespace fgan::cuda
