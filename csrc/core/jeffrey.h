// Jeffrey's divergence. Its conjugate has no closed form: everything follows from the log ratio
// d, the root of d - expm1(-d) = v.
#pragma once

#include "core/shapes.h"

namespace fgan {

template <class V>
struct JeffreyRoot {
  V d, residual;

  FGAN_INLINE explicit JeffreyRoot(V v) {
    using T = Scalar<V>;
    // The guess is within 0.04. On the far left, w = e^-d solves w = y - log w with y = 1 - v.
    const V y = 1 - v;
    const V left = at_least(-rough_log(mul_add(rough_log(y), -0.82, y)), -Format<T>::kLogMax);
    const V middle = v * mul_add(v, jeffrey_guess_tail(v), 0.5);
    d = v < -3 ? left : v > 5 ? v - 1 : middle;
    refine<true>(v);
    if constexpr (!kIsFloat<V>) refine<false>(v);
    d = is_finite(v) ? d : v;
    residual = is_finite(v) ? residual : V{};
  }

 private:
  // Newton's step h leaves an error of h^2 / 2, or when extended by series reversion, h^5 / 5.
  template <bool Extended>
  FGAN_INLINE void refine(V v) {
    using T = Scalar<V>;
    const Exponential<V> e(-d);
    const V m = e.minus_one_times(1);
    const V h = ((v - d) + m) / (2 + m), t = 1 - 1 / (2 + m);
    const V cubic = mul_add(t, 0.5, -1. / 6);
    const V quartic = polynomial(t, T(1. / 24), T(-5. / 12), T(5. / 8));
    const V step =
        !Extended ? h : mul_add(h * t * h, mul_add(h, mul_add(h, quartic, cubic), 0.5), h);
    const V refined = d + step;
    residual = (d - refined) + step;
    d = refined;
  }
};

// scale (expm1(d) + d)
template <class T>
struct JeffreyConjugate : Scaled<T> {
  static constexpr bool kCostly = true, kTakesRate = false;
  using Scaled<T>::Scaled;

  template <class V>
  FGAN_INLINE Jet<V> operator()(V v) const {
    const T scale = this->gain[0];
    const JeffreyRoot<V> root(v);
    const Exponential<V> ratio(root.d, root.residual);
    const V slope = ratio.times(scale), u = at_most(ratio.times(T(1)), Format<T>::kMax);
    return {linear_near_zero(v, scale, mul_add(root.d, scale, ratio.minus_one_times(scale))), slope,
            slope * (u / (1 + u))};
  }
};

// d
template <class T>
struct JeffreyLogRatio : Scaled<T> {
  static constexpr bool kCostly = true, kRare = true, kTakesRate = false;
  using Scaled<T>::Scaled;

  template <class V>
  FGAN_INLINE Jet<V> operator()(V v) const {
    const JeffreyRoot<V> root(v);
    const auto positive = root.d > 0;
    const V e =
        Exponential<V>(-magnitude(root.d), positive ? -root.residual : root.residual).times(T(1));
    const V slope = (positive ? splat<V>(1) : e) / (1 + e);
    const V bend = e / mul_add(e, 2 + e, 1);
    return {root.d, slope, slope * bend, root.residual, bend};
  }
};

}  // namespace fgan
