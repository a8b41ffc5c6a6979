// The CUDA entry points. They enqueue work on a stream and never wait for it.
#pragma once

#include <functional>

#include "core/totals.h"

namespace fgan::cuda {

struct Queue {
  void* stream;  // a cudaStream_t
  int multiprocessors;
};

// Gives scratch memory on the device. It is called at most once, and not for small inputs.
using Allocate = std::function<void*(size_t bytes)>;

template <class T>
struct Launcher {
  Queue queue;

  // out = upstream weight term^(order)(logits) / divisor, for each segment.
  void map(const Job<T>& job, int order, std::span<const Segment> segments) const;

  void sum(const Job<T>& job, bool stats, std::span<const Segment> segments, const Results& results,
           const Allocate& allocate) const;
};

}  // namespace fgan::cuda
