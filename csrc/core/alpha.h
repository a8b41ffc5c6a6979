// The alpha family above order k = 1; up to there it has closed forms. With p = k / (k - 1) and
// s = max(0, 1 + (k - 1) v), the conjugate is (s^p - 1) / k and the log ratio is log(s) / (k - 1).
#pragma once

#include <cmath>

#include "core/shapes.h"

namespace fgan {

// A constant p, kept so that p log u is formed without the rounding error of a large logarithm.
template <class N>
struct Power {
  N value;
  N octave_hi, octave_lo;  // p log 2; the first is short enough to multiply exponents exactly

  // p = top / bottom, in twice the precision, since its own rounding would be magnified by log u.
  static Power of(double top, double bottom) {
    constexpr double kLn2Rest = 2.3190468138462996e-17;
    const double p = top / bottom, p_rest = std::fma(-p, bottom, top) / bottom;
    const N hi = upper_half(N(p * kLn2));
    return {N(p), hi, N(std::fma(p, kLn2, -double(hi)) + (p * kLn2Rest + p_rest * kLn2))};
  }

  // u^p. Finite stand-ins for an infinite logarithm give every limit, u^0 = 1 too.
  template <class V>
  FGAN_INLINE Exponential<V> raise(Logarithm<V> log) const {
    const V exponent = at_most(log.exponent, 0x1p80);
    return {exponent * octave_hi, mul_add(exponent, octave_lo, log.rest * value)};
  }

  // p log u, with its rounding error as the residual.
  template <class V>
  FGAN_INLINE Jet<V> times(Logarithm<V> log, V slope, V bend) const {
    const V hi = log.exponent * octave_hi;
    const V lo = mul_add(at_most(log.exponent, 0x1p80), octave_lo, log.rest * value);
    const V sum = hi + lo;
    return {sum, slope, slope * bend, (hi - sum) + lo, bend};
  }
};

// log s for s = 1 + c v > 0, where c v itself may overflow.
template <class V>
FGAN_INLINE Logarithm<V> log_of_line(V v, Scalar<V> c) {
  using T = Scalar<V>;
  constexpr T kHuge = Format<T>::kMax / 256;
  const auto huge = v * c > kHuge;
  const V x = huge ? v * T(0x1p-64) : v;
  const Logarithm<V> log = logarithm(mul_add(x, c, 1), x * c);
  return {huge ? log.exponent + 64 : log.exponent, log.rest};
}

// scale (s^p - 1) / k
template <class T>
struct AlphaConjugate {
  static constexpr bool kCostly = true;
  T steepness, scale, value_gain;
  Power<T> powers[3];  // p, p - 1, p - 2

  AlphaConjugate() = default;
  explicit AlphaConjugate(const Function& f)
      : steepness(T(f.order - 1)), scale(T(f.scale)), value_gain(T(f.scale / f.order)) {
    const double k = f.order;
    powers[0] = Power<T>::of(k, k - 1);
    powers[1] = Power<T>::of(1, k - 1);
    powers[2] = Power<T>::of(2 - k, k - 1);
  }

  template <class V>
  FGAN_INLINE Jet<V> operator()(V v) const {
    const auto flat = mul_add(v, steepness, 1) <= 0;
    const Logarithm<V> log = log_of_line(v, steepness);
    const V value = linear_near_zero(v, scale, powers[0].raise(log).minus_one_times(value_gain));
    return {flat ? splat<V>(-value_gain) : value, flat ? V{} : powers[1].raise(log).times(scale),
            flat ? V{} : powers[2].raise(log).times(scale)};
  }
};

// scale log(s) / rate, s = max(0, 1 + rate v). Where s is 0 it is a level -inf.
template <class T>
struct Log1pOverRate {
  static constexpr bool kCostly = true, kRare = true, kTakesRate = true;
  T rate, scale;
  Power<T> gain;

  Log1pOverRate() = default;
  explicit Log1pOverRate(const Function& f)
      : rate(T(f.rate)), scale(T(f.scale)), gain(Power<T>::of(f.scale, f.rate)) {}

  template <class V>
  FGAN_INLINE Jet<V> operator()(V v) const {
    const V s = mul_add(v, rate, 1);
    const auto flat = s <= 0, overflows = s > Format<T>::kMax;
    const V bottom = overflows ? v : s;
    const V slope = (overflows ? splat<V>(gain.value) : splat<V>(scale)) / bottom;
    const V bend = (overflows ? splat<V>(-1) : splat<V>(-rate)) / bottom;
    Jet<V> jet = gain.times(log_of_line(v, rate), flat ? V{} : slope, flat ? V{} : bend);
    jet.value = flat ? splat<V>(-kInfinity) : linear_near_zero(v, scale, jet.value);
    return jet;
  }
};

}  // namespace fgan
