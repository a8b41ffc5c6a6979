// Vector loops over one block.
#pragma once

#include "cpu/staging.h"

namespace fgan::cpu {
namespace {

template <class T>
struct alignas(kVectorBytes) Block {
  T data[kBlock];
};

// keep(i, compute(i)) for each vector of `count` elements padded to a multiple of kStep. A loss is
// one long chain of dependent operations, so the compiler is given `Chains` of them to interleave.
template <class T, int Chains, class Compute, class Keep>
FGAN_INLINE void for_each_vector(int count, Compute compute, Keep keep) {
  const int padded = round_up(count, kStep);
  constexpr int n = kLanes<T>;
  int i = 0;
  for (; i + Chains * n <= padded; i += Chains * n) {
    [&]<int... J>(std::integer_sequence<int, J...>) FGAN_INLINE_LAMBDA {
      const decltype(compute(i)) y[] = {compute(i + J * n)...};
      (keep(i + J * n, y[J]), ...);
    }(std::make_integer_sequence<int, Chains>());
  }
  for (; i < padded; i += n) keep(i, compute(i));
}

// to[i] = at(i)
template <class T, class At>
FGAN_INLINE void fill(T* to, int count, At at) {
  for_each_vector<T, 4>(count, at,
                        [&](int i, Vector<T> y) FGAN_INLINE_LAMBDA { store(to + i, y); });
}

// to[i] = f(from[i]...)
template <class T, class F, class... From>
FGAN_INLINE void transform(T* to, int count, F f, const From*... from) {
  fill(to, count, [&](int i) FGAN_INLINE_LAMBDA { return f(load<Vector<T>>(from + i)...); });
}

template <class T>
FGAN_INLINE int count_above(const T* x, int count, T threshold) {
  using V = Vector<T>;
  // Four counts, so that no addition waits for the one before it.
  constexpr int kCounts = 4;
  Bits<V> counts[kCounts] = {};
  int i = 0, total = 0;
  for (; i + kCounts * kLanes<T> <= count; i += kCounts * kLanes<T>) {
    for (int c = 0; c < kCounts; ++c) {
      counts[c] = load<V>(x + i + c * kLanes<T>) > threshold ? counts[c] + 1 : counts[c];
    }
  }
  const Bits<V> lanes = (counts[0] + counts[1]) + (counts[2] + counts[3]);
  for (int lane = 0; lane < kLanes<T>; ++lane) total += int(lanes[lane]);
  for (; i < count; ++i) total += x[i] > threshold;
  return total;
}

// Of `count` elements padded to a multiple of kStep.
template <class T>
FGAN_INLINE bool all_finite(const T* x, int count) {
  using V = Vector<T>;
  auto finite = is_finite(V{});
  for (int i = 0; i < round_up(count, kStep); i += kLanes<T>) finite &= is_finite(load<V>(x + i));
  return all_lanes(reinterpret<decltype(Floats{} < 0)>(finite));
}

template <class T>
struct Reader {
  const T* data;

  FGAN_INLINE Vector<T> operator()(int i) const { return load<Vector<T>>(data + i); }
};

template <class T>
const T* ones() {
  static constexpr Block<T> block = [] {
    Block<T> filled;
    for (T& x : filled.data) x = 1;
    return filled;
  }();
  return block.data;
}

template <class T>
FGAN_INLINE const T* repeat(T x, int count, T* block) {
  fill(block, count, [x](int) FGAN_INLINE_LAMBDA { return splat<Vector<T>>(x); });
  return block;
}

// As `stage`, for the blocks of one tile in order. An operand that is broadcast along whole blocks,
// such as a weight for each image, is read once for all of them.
template <class T>
class FactorStage {
 public:
  const T* operator()(const Segment& segment, const Operand& operand, int64_t begin, int count) {
    if (begin + count <= level_until_) return block_.data;
    if (operand.strides[0] == 0) level_until_ = begin + locate(segment, operand, begin).run;
    return begin + count <= level_until_
               ? repeat(*stage(segment, operand, begin, 1, block_.data), count, block_.data)
               : stage(segment, operand, begin, count, block_.data);
  }

 private:
  Block<T> block_;
  int64_t level_until_ = 0;
};

}  // namespace
}  // namespace fgan::cpu
