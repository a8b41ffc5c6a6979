// Sums each block by a tree (at most 4 eps), and the blocks in compensated double.
#pragma once

#include "core/totals.h"
#include "cpu/blocks.h"

namespace fgan::cpu {
namespace {

template <class T>
class Accumulator {
 public:
  // at(i) is the vector of the block's elements from i on.
  template <class At>
  void add(At at, int count) {
    if (count == kBlock) return add_whole(at);
    Block<T> padded;
    fill(padded.data, count, at);
    memset(padded.data + count, 0, (kBlock - count) * sizeof(T));
    add_whole(Reader<T>{padded.data});
  }

  Sum total() const {
    Sum total{};
    for (int lane = 0; lane < kLanes<double>; ++lane) total.add(Sum{sum_.hi[lane], sum_.lo[lane]});
    return total;
  }

 private:
  template <class At>
  void add_whole(At at) {
    Vector<T> lanes = tree<kBlock>(at, 0, 1);
    double scale = 1;
    if constexpr (kIsFloat<T>) {
      if (!all_lanes(is_finite(lanes))) lanes = shrunk_tree(at), scale = kBlock;
    }
    T parts[kLanes<T>];
    store(parts, lanes);
    for (int first = 0; first < kLanes<T>; first += kLanes<double>) {
      Vector<double> wide{};
      for (int lane = 0; lane < kLanes<double>; ++lane) wide[lane] = double(parts[first + lane]);
      sum_.add(wide * scale);
    }
  }

  template <int Count, class At>
  FGAN_INLINE static Vector<T> tree(At at, int first, T scale) {
    if constexpr (Count > kLanes<T>) {
      return tree<Count / 2>(at, first, scale) + tree<Count / 2>(at, first + Count / 2, scale);
    } else {
      return at(first) * scale;
    }
  }

  // Out of line, or its loads would be shared with the usual tree's and spill.
  template <class At>
  FGAN_OUTLINE static Vector<T> shrunk_tree(At at) {
    return tree<kBlock>(at, 0, T(1) / kBlock);
  }

  SumOf<Vector<double>> sum_{};
};

}  // namespace
}  // namespace fgan::cpu
