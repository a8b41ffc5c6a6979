// The alpha family; Formula::parameter is the order k. With p = k / (k - 1), the conjugate is
// (s^p - 1) / k and the log ratio is log(s) / (k - 1).
#pragma once

#include <cmath>
#include <numbers>

#include "core/shapes.h"

namespace fgan {

// A constant p, kept so that p log u is formed without the rounding error of a large logarithm.
template <class N>
struct Power {
  N value;
  N octave_hi, octave_lo;  // p log 2; the first is short enough to multiply exponents exactly

  // In long double, since the rounding of p itself would be magnified by log u.
  static Power of(long double p) {
    const long double octave = p * std::numbers::ln2_v<long double>;
    const N hi = upper_half(N(octave));
    return {N(p), hi, N(octave - static_cast<long double>(hi))};
  }

  // u^p. Finite stand-ins for an infinite logarithm give every limit, u^0 = 1 too.
  template <class V>
  FGAN_INLINE Exponential<V> raise(Logarithm<V> log) const {
    const V exponent = at_most(log.exponent, 0x1p80);
    return {exponent * octave_hi, mul_add(exponent, octave_lo, log.rest * value)};
  }

  // p log u, with its rounding error as the residual.
  template <class V>
  FGAN_INLINE Jet<V> times(Logarithm<V> log, V slope, V curvature) const {
    const V hi = log.exponent * octave_hi;
    const V lo = mul_add(at_most(log.exponent, 0x1p80), octave_lo, log.rest * value);
    const V sum = hi + lo;
    return {sum, slope, curvature, (hi - sum) + lo};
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

// k > 1: scale (s^p - 1) / k, s = max(0, 1 + (k - 1) v)
template <class T>
struct AlphaAboveConjugate {
  static constexpr bool kCostly = true;
  T steepness, scale, value_gain;
  Power<T> powers[3];  // p, p - 1, p - 2

  AlphaAboveConjugate() = default;
  explicit AlphaAboveConjugate(const Formula& f)
      : steepness(T(f.parameter - 1)), scale(T(f.scale)), value_gain(T(f.scale / f.parameter)) {
    const long double k = f.parameter;
    powers[0] = Power<T>::of(k / (k - 1));
    powers[1] = Power<T>::of(1 / (k - 1));
    powers[2] = Power<T>::of((2 - k) / (k - 1));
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

// scale log(s), s = max(0, 1 + rate v). Where s is 0 it is a level -inf.
template <class T>
struct Log1p {
  static constexpr bool kCostly = true, kRare = true;
  T rate, slope_at_zero;
  Power<T> scale;

  Log1p() = default;
  explicit Log1p(const Formula& f)
      : rate(T(f.rate)), slope_at_zero(T(f.scale * f.rate)), scale(Power<T>::of(f.scale)) {}

  template <class V>
  FGAN_INLINE Jet<V> operator()(V v) const {
    const V s = mul_add(v, rate, 1);
    const auto flat = s <= 0;
    const V slope = flat ? V{} : slope_at_zero / s;
    Jet<V> jet = scale.times(log_of_line(v, rate), slope, flat ? V{} : -slope * (rate / s));
    jet.value = flat ? splat<V>(-kInfinity) : linear_near_zero(v, slope_at_zero, jet.value);
    return jet;
  }
};

// k < 1, where s = (1 - k) softplus(-v).
template <class T>
struct AlphaBelow {
  static constexpr bool kCostly = true;
  T steepness, log_steepness, inverse_steepness;  // of 1 - k

  AlphaBelow() = default;
  explicit AlphaBelow(double k)
      : steepness(T(1 - k)), log_steepness(T(std::log1p(-k))), inverse_steepness(T(1 / (1 - k))) {}

  template <class V>
  struct Parts {
    Logarithm<V> log;      // of s
    Logistic<V> logistic;  // of -v
    V softplus;
  };

  template <class V>
  FGAN_INLINE Parts<V> parts(V v) const {
    // Past the tail softplus(-v) would underflow, and its logarithm is exactly linear.
    const Logistic<V> s(-at_most(v, Format<T>::kDeepTail));
    const V softplus = s.softplus();
    const Logarithm<V> log = logarithm(softplus);
    const V beyond = at_least(v - Format<T>::kDeepTail, 0);
    return {{log.exponent, (log.rest + log_steepness) - beyond}, s, softplus};
  }

  // d' / shrink
  template <class V>
  FGAN_INLINE V ratio_slope(const Parts<V>& p, V shrink) const {
    return p.logistic.sigmoid_over(p.softplus * shrink, inverse_steepness);
  }
};

// scale (s^p - 1) / k
template <class T>
struct AlphaBelowConjugate : AlphaBelow<T> {
  T scale, value_gain;
  Power<T> power;

  AlphaBelowConjugate() = default;
  explicit AlphaBelowConjugate(const Formula& f)
      : AlphaBelow<T>(f.parameter),
        scale(T(f.scale)),
        value_gain(T(f.scale / f.parameter)),
        power(Power<T>::of(f.parameter / (f.parameter - 1.L))) {}

  template <class V>
  FGAN_INLINE Jet<V> operator()(V v) const {
    const auto p = this->parts(v);
    const Exponential<V> raised = power.raise(p.log);
    // b' = s^p d'. On the far left d' can underflow where b' does not, so it is lifted meanwhile.
    constexpr T kFar = T(kIsFloat<T> ? 0x1p32 : 0x1p256);
    const V shrink = v < -kFar ? splat<V>(1 / (kFar * kFar)) : splat<V>(1);
    const V lifted = this->ratio_slope(p, shrink);
    const V bend = lifted * shrink - p.logistic.complement();
    return {raised.minus_one_times(value_gain), raised.times(lifted * scale) * shrink,
            raised.times(lifted * scale * bend) * shrink};
  }
};

// log(s) / (k - 1)
template <class T>
struct AlphaBelowLogRatio : AlphaBelow<T> {
  static constexpr bool kRare = true;
  Power<T> scale;

  AlphaBelowLogRatio() = default;
  explicit AlphaBelowLogRatio(const Formula& f)
      : AlphaBelow<T>(f.parameter), scale(Power<T>::of(1 / (f.parameter - 1.L))) {}

  template <class V>
  FGAN_INLINE Jet<V> operator()(V v) const {
    const auto p = this->parts(v);
    const V slope = this->ratio_slope(p, splat<V>(1));
    return scale.times(p.log, slope, slope * (slope * this->steepness - p.logistic.complement()));
  }
};

}  // namespace fgan
