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
struct Reader {
  const T* data;

  FGAN_INLINE Vector<T> operator()(int i) const { return load<Vector<T>>(data + i); }
};

// A factor for each element of a block, or one for all of them, read without a branch.
template <class T>
struct Factor {
  const T* data;
  int index_mask;

  // As `stage`. An operand that is broadcast along the whole block is read only once.
  static Factor staged(const Segment& segment, const Operand& operand, int64_t begin, int count,
                       T* block) {
    const bool level = operand.strides[0] == 0 && locate(segment, operand, begin).run >= count;
    return {stage(segment, operand, begin, level && count > kStep ? kStep : count, block),
            level ? 0 : -1};
  }

  static Factor shared(const Vector<T>& x) { return {reinterpret_cast<const T*>(&x), 0}; }
  static Factor one() {
    static constexpr Vector<T> ones = Vector<T>{} + 1;
    return shared(ones);
  }

  FGAN_INLINE Vector<T> operator()(int i) const { return load<Vector<T>>(data + (i & index_mask)); }
};

}  // namespace
}  // namespace fgan::cpu
