// One tile of the scores of all pairs, which a kernel turns in place into the loss's slopes.
#pragma once

#include <vector>

#include "core/segment.h"

namespace fgan {

// The positive pairs, as ascending keys row * width + column. A key may repeat.
struct Positives {
  int64_t width;
  const int64_t* keys;    // null for the diagonal
  const int64_t* starts;  // each row's first key, and their end; null for one key a row

  // Calls visit(column - first) for the row's positives among `count` columns from `first` on.
  template <class Visitor>
  FGAN_INLINE void in_row(int64_t row, int64_t first, int count, Visitor visit) const {
    const int64_t lowest = row * width + first;
    const auto key = [&](int64_t k) FGAN_INLINE_LAMBDA { return keys ? keys[k] : k * width + k; };
    const int64_t end = starts ? starts[row + 1] : row + 1;
    int64_t k = starts ? starts[row] : row;
    for (int64_t after = end; k < after;) {
      const int64_t middle = (k + after) / 2;
      key(middle) < lowest ? k = middle + 1 : after = middle;
    }
    for (; k < end && key(k) < lowest + count; ++k) visit(int(key(k) - lowest));
  }
};

// The logit of a pair is scale * score + bias. Its score is replaced by scale * g, where g is the
// gain times the term's slope: the real side's for a positive pair, else the fake side's.
template <class T>
struct PairTile {
  void* scores;  // dense, rows x columns
  Dtype dtype;
  int rows, columns;
  int64_t first_row, first_column;
  Positives positives;
  const T* scale;  // null for 1
  const T* bias;   // null for 0
  bool bias_by_column;
  T gains[2];            // by side
  const T* gains_found;  // instead of those, where the positives are counted on the device
  bool wants_slopes;     // otherwise only the terms are summed
  bool wants_of_scale, wants_of_bias;
  T* column_sums;  // of g, for a bias by column

  FGAN_INLINE T gain(int side) const { return gains_found ? gains_found[side] : gains[side]; }
};

template <class S>
struct PairSums {
  S terms[2];  // by side
  S of_scale;  // g * score
  S of_bias;   // g

  PairSums<double> values() const {
    return {{terms[0].value(), terms[1].value()}, of_scale.value(), of_bias.value()};
  }
};

// Where the positives lie in the tile, ascending and each once.
template <class T>
void positive_offsets(const PairTile<T>& tile, std::vector<int>& offsets) {
  offsets.clear();
  for (int row = 0; row < tile.rows; ++row) {
    tile.positives.in_row(tile.first_row + row, tile.first_column, tile.columns, [&](int column) {
      const int offset = row * tile.columns + column;
      if (offsets.empty() || offsets.back() != offset) offsets.push_back(offset);
    });
  }
}

}  // namespace fgan
