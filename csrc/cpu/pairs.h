// The kernel of pairwise_loss. The tile is taken as one long row, so its shape costs nothing.
#pragma once

#include "core/pairs.h"
#include "cpu/accumulator.h"
#include "cpu/terms.h"

namespace fgan::cpu {
namespace {

// Calls visit(first element, first column, length) for each row that a block touches.
template <class Visitor>
FGAN_INLINE void for_each_run(int at, int count, int columns, Visitor visit) {
  for (int done = 0, column = at % columns; done < count; column = 0) {
    const int length = columns - column < count - done ? columns - column : count - done;
    visit(done, column, length);
    done += length;
  }
}

template <class T>
void pairs(const Job<T>& job, const PairTile<T>& tile, std::span<const int> positives,
           PairSums<Sum>& sums) {
  using V = Vector<T>;
  [[maybe_unused]] const FlushSubnormalResults flush(true);
  Segment flat{};
  flat.logits = {tile.scores, {1}, tile.dtype, Access::kDense};
  flat.size = tile.rows * tile.columns, flat.rank = 1;
  const T scale = tile.scale ? *tile.scale : 1;
  Block<T> widened, shifted, biases, values, slopes, gains[2];
  for (const int side : {0, 1}) repeat(tile.gain(side), kBlock, gains[side].data);
  repeat(tile.bias && !tile.bias_by_column ? *tile.bias : T(0), kBlock, biases.data);

  // values = term(logits), and slopes = gain term'(logits) if those are wanted.
  const auto apply = [&](int side, const T* logits, int count, T* to_values, T* to_slopes) {
    const Logits<T> given{logits, nullptr, count};
    if (tile.wants_slopes) {
      apply_term<1>(job.terms[side], given, gains[side].data, to_slopes, to_values);
    } else {
      apply_term<0>(job.terms[side], given, ones<T>(), to_values);
    }
    if constexpr (!kIsFloat<T>) {
      if (tile.dtype == Dtype::kFloat64) return;
      transform(to_values, count, [](V y) { return overflow_as_float(y); }, to_values);
    }
  };

  Accumulator<T> fake_terms, of_scale, of_bias;
  const int *positive = positives.data(), *const last = positive + positives.size();
  for (int at = 0; at < flat.size; at += kBlock) {
    const int count = flat.size - at < kBlock ? int(flat.size - at) : kBlock;
    const T* const scores = stage(flat, flat.logits, at, count, widened.data);
    if (tile.bias_by_column) {
      for_each_run(at, count, tile.columns, [&](int i, int column, int length) {
        memcpy(biases.data + i, tile.bias + tile.first_column + column, length * sizeof(T));
      });
    }
    const T* logits = scores;
    if (tile.scale || tile.bias) {
      transform(
          shifted.data, count, [scale](V s, V bias) { return mul_add(s, scale, bias); }, scores,
          biases.data);
      logits = shifted.data;
    }
    apply(1, logits, count, values.data, slopes.data);

    Block<T> picked, real_values, real_slopes;
    int found = 0;
    for (; positive + found < last && positive[found] < at + count; ++found) {
      picked.data[found] = logits[positive[found] - at];
    }
    if (found > 0) {
      for (int i = found; i % kStep; ++i) picked.data[i] = 0;
      apply(0, picked.data, found, real_values.data, real_slopes.data);
    }
    for (int i = 0; i < found; ++i, ++positive) {
      sums.terms[0].add(double(real_values.data[i]));
      values.data[*positive - at] = 0;
      if (tile.wants_slopes) slopes.data[*positive - at] = real_slopes.data[i];
    }
    fake_terms.add(Reader<T>{values.data}, count);
    if (!tile.wants_slopes) continue;

    const Reader<T> slope{slopes.data}, score{scores};
    if (tile.wants_of_scale) {
      of_scale.add([=](int i) FGAN_INLINE_LAMBDA { return slope(i) * score(i); }, count);
    }
    if (tile.wants_of_bias) of_bias.add(slope, count);
    if (tile.column_sums) {
      for_each_run(at, count, tile.columns, [&](int i, int column, int length) {
        T* __restrict to = tile.column_sums + column;
        for (int j = 0; j < length; ++j) to[j] += slopes.data[i + j];
      });
    }
    void* const out = static_cast<char*>(tile.scores) + at * size_of(tile.dtype);
    const bool direct = scores == out;
    transform(
        direct ? static_cast<T*>(out) : slopes.data, count, [scale](V g) { return g * scale; },
        slopes.data);
    if (!direct) narrow(slopes.data, out, tile.dtype, count);
  }
  sums.terms[1].add(fake_terms.total());
  sums.of_scale.add(of_scale.total());
  sums.of_bias.add(of_bias.total());
}

}  // namespace
}  // namespace fgan::cpu
