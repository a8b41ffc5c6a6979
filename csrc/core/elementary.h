// Branch-free exponentials and logarithms, in the pieces that the losses need.
#pragma once

#include "core/number.h"
#include "core/polynomials.h"

namespace fgan {

// 2^n from a word whose low bits hold n + bias.
template <class V>
FGAN_INLINE V power_of_two(Bits<V> biased) {
  return reinterpret<V>(biased << Format<Scalar<V>>::kMantissaBits);
}

// Adding this rounds to an integer, and leaves that integer in the low bits.
template <class T>
inline constexpr T kRounder = T(3) * T(uint64_t{1} << (Format<T>::kMantissaBits - 1));

// e^x = 2^n (1 + rest), with |rest| < 0.42.
template <class V>
struct Reduced {
  V rest, n;
  Bits<V> biased;  // n + bias in the low bits
};

// x = hi + lo, or hi alone. n ln2_hi and its difference from hi are exact.
template <class V, class... Lo>
FGAN_INLINE Reduced<V> reduce(int bias, V hi, Lo... lo) {
  using T = Scalar<V>;
  const T rounder = kRounder<T> + T(bias);
  const V shifted = mul_add((hi + ... + lo), T(1 / kLn2), rounder);
  const V n = shifted - rounder;
  const V r = mul_add(n, -Format<T>::kLn2Lo, (mul_add(n, -Format<T>::kLn2Hi, hi) + ... + lo));
  return {mul_add(r * r, expm1_tail(r), r), n, bits_of(shifted)};
}

// e^-|x|, whose power of two needs no splitting.
template <class V>
class Decay {
  using F = Format<Scalar<V>>;

 public:
  FGAN_INLINE explicit Decay(V x) : e_(reduce(F::kBias, at_least(-magnitude(x), F::kLogZero))) {}

  // To 1 ULP, or zero where it is subnormal.
  FGAN_INLINE V value() const { return (1 + e_.rest) * power(); }
  FGAN_INLINE V minus_one() const { return mul_add(power(), e_.rest, power() - 1); }

 private:
  FGAN_INLINE V power() const { return power_of_two<V>(e_.biased); }

  Reduced<V> e_;
};

// e^x for any x. A gain is applied before the power of two, so a product overflows or
// underflows only where the exact one does (for gains within 2^+-100).
template <class V>
class Exponential {
  using T = Scalar<V>;
  using F = Format<T>;

 public:
  FGAN_INLINE explicit Exponential(V x) : e_(reduce(2 * F::kBias, bounded(x))) {}

  // e^(hi + lo), without the rounding of that sum.
  FGAN_INLINE Exponential(V hi, V lo) {
    const auto inside = magnitude(hi + lo) < F::kExpLimit;
    e_ = reduce(2 * F::kBias, inside ? hi : bounded(hi + lo), inside ? lo : V{});
  }

  // gain e^x, to 1.5 ULP.
  template <class Gain>
  FGAN_INLINE V times(Gain gain) const {
    return scaled(mul_add(e_.rest, gain, gain));
  }

  // e^x - 1 to 2.2 ULP, for x up to log(max) - 1.
  FGAN_INLINE V minus_one() const {
    const V power = scaled(splat<V>(1));
    return mul_add(power, e_.rest, power - 1);
  }

  // gain (e^x - 1), for any x. Half of it is formed first: where that half's power of two
  // overflows, so does the result.
  FGAN_INLINE V minus_one_times(T gain) const {
    const T half = magnitude(gain) / 2;
    const V power = at_most(scaled(splat<V>(half)), F::kMax);
    return mul_add(power, e_.rest, power - half) * times_sign(T(2), gain);
  }

 private:
  FGAN_INLINE static V bounded(V x) { return at_most(at_least(x, -F::kExpLimit), F::kExpLimit); }

  // y 2^n, in two halves so that each is a normal number. AVX-512 does the same in one step.
  FGAN_INLINE V scaled(V y) const {
#if defined(__AVX512F__)
    if constexpr (sizeof(V) == 64 && kIsFloat<V>) return _mm512_maskz_scalef_ps(0xffff, y, e_.n);
    if constexpr (sizeof(V) == 64 && !kIsFloat<V>) return _mm512_maskz_scalef_pd(0xff, y, e_.n);
#endif
    return y * power_of_two<V>(e_.biased >> 1) * power_of_two<V>(e_.biased - (e_.biased >> 1));
  }

  Reduced<V> e_;
};

// log(1 + x) for x in [0, 1], to 1.5 ULP.
template <class V>
FGAN_INLINE V log1p_unit(V x) {
  return mul_add(x * x, log1p_unit_tail(x), x);
}

// u = 2^exponent (1 + fraction), with 1 + fraction in [sqrt(1/2), sqrt(2)).
template <class V>
struct Decomposed {
  V exponent, fraction;
};

// For positive normal u.
template <class V>
FGAN_INLINE Decomposed<V> decompose(V u) {
  using T = Scalar<V>;
  using F = Format<T>;
  const Bits<V> one = bits_of(splat<V>(1));
  const Bits<V> biased = (bits_of(u) + (one - bits_of(splat<V>(0.70710678)))) >> F::kMantissaBits;
  return {reinterpret<V>(biased | bits_of(splat<V>(kRounder<T>))) - (kRounder<T> + F::kBias),
          reinterpret<V>(bits_of(u) + one - (biased << F::kMantissaBits)) - 1};
}

// log u = exponent log 2 + rest. Apart, the two hold the logarithm to an absolute error of one
// rounding however large it is, which is what a power of u needs.
template <class V>
struct Logarithm {
  V exponent, rest;

  FGAN_INLINE V value() const { return mul_add(exponent, kLn2, rest); }
};

// For u positive and normal, infinite or NaN.
template <class V>
FGAN_INLINE Logarithm<V> logarithm(V u, V u_minus_one) {
  const Decomposed<V> parts = decompose(u);
  const V x = parts.exponent == 0 ? u_minus_one : parts.fraction;
  return {u <= Format<Scalar<V>>::kMax ? parts.exponent : u,
          mul_add(x * x, log1p_centred_tail(x), x)};
}

template <class V>
FGAN_INLINE Logarithm<V> logarithm(V u) {
  return logarithm(u, u - 1);
}

// log u to 0.003, for a starting guess.
template <class V>
FGAN_INLINE V rough_log(V u) {
  using T = Scalar<V>;
  const Decomposed<V> parts = decompose(u);
  return mul_add(parts.exponent, kLn2,
                 parts.fraction * polynomial(parts.fraction, T(1), T(-0.52), T(0.31)));
}

// softplus(x) = log(1 + e^x) and the logistic function, from one exponential.
template <class V>
struct Logistic {
  Decay<V> decayed;
  V x, e;

  FGAN_INLINE explicit Logistic(V argument) : decayed(argument), x(argument), e(decayed.value()) {}

  FGAN_INLINE V softplus() const { return at_least(x, 0) + log1p_unit(e); }
  FGAN_INLINE V sigmoid() const { return divide_by_moderate(x > 0 ? splat<V>(1) : e, 1 + e); }
  // gain sigmoid(x) / y in one division.
  FGAN_INLINE V sigmoid_over(V y, Scalar<V> gain) const {
    return (x > 0 ? splat<V>(gain) : e * gain) / (y * (1 + e));
  }
  FGAN_INLINE V complement() const { return divide_by_moderate(x > 0 ? e : splat<V>(1), 1 + e); }
  FGAN_INLINE V density() const { return divide_by_moderate(e, mul_add(e, 2 + e, 1)); }
};

}  // namespace fgan
