// The a or b of a user's formula, from tables of log(y / v) and log y'. Both are smooth, whatever
// cancels or overflows in the formula itself. fgan_ops/_tabulate.py fits them.
//
// Each side of zero is cut into equal pieces up to kReach. A piece is a row: a short constant, and
// a polynomial in the distance t from the piece's inner end. One more row goes on for ever, with
// log y' growing as rate * t; the row of the value has that rate alone, as y follows by
// integration.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/rows.h"
#include "core/shapes.h"

namespace fgan {

inline constexpr int kReach = 80;

struct Table {
  // [value, slope][right, left][pieces + 1], in the memory of the device that will read them.
  const Row<float>* floats;
  const Row<double>* doubles;
  int pieces;
  // Past kReach, y = end_value + end_gain expm1(rate t), or end_gain t where the rate is 0.
  double end_value[2], end_gain[2];
};

// scale y(rate v)
template <class T>
struct Tabulated : Scaled<T> {
  static constexpr bool kCostly = true, kRare = true;
  T pieces_in_a_unit, piece_length;
  uint32_t rows_a_side;
  const Row<T>* rows;
  T end_value[2], end_gain[2];

  Tabulated() = default;
  explicit Tabulated(const Function& f)
      : Scaled<T>(f),
        pieces_in_a_unit(T(f.table->pieces / kReach)),
        piece_length(1 / pieces_in_a_unit),
        rows_a_side(f.table->pieces + 1) {
    if constexpr (kIsFloat<T>) {
      rows = f.table->floats;
    } else {
      rows = f.table->doubles;
    }
    for (int side = 0; side < 2; ++side) {
      end_value[side] = T(f.scale * f.table->end_value[side]);
      // Neither 0 nor inf, since it meets both.
      const double gain = f.scale * f.table->end_gain[side];
      const double size = std::clamp<double>(std::abs(gain), Format<T>::kMin, Format<T>::kMax);
      end_gain[side] = T(std::copysign(size, gain));
    }
  }

  template <class V>
  FGAN_INLINE Jet<V> operator()(V v) const {
    const V x = v * this->rate, distance = magnitude(x);
    const auto left = x < 0, inside = distance < kReach;  // NaN is outside, so its row exists
    const V shifted =
        mul_add(inside ? distance : splat<V>(kReach), pieces_in_a_unit, -0.5) + kRounder<T>;
    const V beyond = mul_add(shifted - kRounder<T>, -piece_length, distance);
    const V t = at_most(beyond, 0x1p100);
    const Bits<V> piece = bits_of(shifted) & 0xfffff, index = left ? piece + rows_a_side : piece;
    const auto exponential = [t](const V(&c)[kRowWidth]) FGAN_INLINE_LAMBDA {
      V rest = c[kRowWidth - 1];
      for (int k = kRowWidth - 2; k > 0; --k) rest = mul_add(rest, t, c[k]);
      return Exponential<V>(c[0], rest);
    };
    const auto by_side = [left](const T(&pair)[2]) FGAN_INLINE_LAMBDA {
      return left ? splat<V>(pair[1]) : splat<V>(pair[0]);
    };

    V c[kRowWidth];
    look_up(rows, index, c);
    const Exponential<V> ratio = exponential(c);
    // A tiny x is lifted, since a gain must stay within 2^+-100.
    const V lift = distance < T(0x1p-60) ? splat<V>(0x1p60) : splat<V>(1);
    const V drop = distance < T(0x1p-60) ? splat<V>(0x1p-60) : splat<V>(1);
    const V near = ratio.times(v * lift * this->gain[1]) * drop;
    const V far = mul_add(c[2] == 0 ? beyond : ratio.minus_one_times(1), by_side(end_gain),
                          by_side(end_value));

    look_up(rows + 2 * rows_a_side, index, c);
    const Exponential<V> slope = exponential(c);
    V bend = c[kRowWidth - 1] * (kRowWidth - 2);
    for (int k = kRowWidth - 2; k > 1; --k) bend = mul_add(bend, t, c[k] * T(k - 1));
    return {inside ? near : far, slope.times(this->gain[1]),
            slope.times((left ? -bend : bend) * this->gain[2])};
  }
};

}  // namespace fgan
