// The weighted Jensen-Shannon family, of weight w.
#pragma once

#include <cmath>

#include "core/shapes.h"

namespace fgan {

template <class T>
struct WeightedJs {
  static constexpr bool kCostly = true;
  T inverse_weight, log_complement;

  WeightedJs() = default;
  explicit WeightedJs(double w) : inverse_weight(T(1 / w)), log_complement(T(std::log1p(-w))) {}

  // What b and d share, with z = softplus(-v) / w and m = 1 - e^-z.
  template <class V>
  struct Parts {
    V z;
    Exponential<V> decayed;  // e^-z
    V log_odds;              // log((1 - w) / m)
    V ratio_slope;           // d'
    V sigmoid;               // of v
  };

  template <class V>
  FGAN_INLINE Parts<V> parts(V v) const {
    // Past the tail softplus(-v) would underflow, and its logarithm is exactly linear.
    const V near = at_most(v, Format<T>::kDeepTail);
    const Logistic<V> s(-near);
    const V z = s.softplus() * inverse_weight;
    const Exponential<V> decayed(-z);
    const V m = -decayed.minus_one();
    const V beyond = at_least(v - Format<T>::kDeepTail, 0);
    return {z, decayed, (log_complement - logarithm(m, decayed.times(T(-1))).value()) + beyond,
            s.sigmoid_over(m, inverse_weight), s.complement()};
  }
};

// scale log((1 - w) / m)
template <class T>
struct WeightedJsConjugate : WeightedJs<T> {
  T scale;

  WeightedJsConjugate() = default;
  explicit WeightedJsConjugate(const Function& f) : WeightedJs<T>(f.weight), scale(T(f.scale)) {}

  template <class V>
  FGAN_INLINE Jet<V> operator()(V v) const {
    const auto p = this->parts(v);
    const V gain = p.ratio_slope * scale;
    return {p.log_odds * scale, p.decayed.times(gain),
            p.decayed.times(gain * (p.ratio_slope - p.sigmoid))};
  }
};

// log((1 - w) / m) - z - log w
template <class T>
struct WeightedJsLogRatio : WeightedJs<T> {
  static constexpr bool kRare = true;
  T log_weight;

  WeightedJsLogRatio() = default;
  explicit WeightedJsLogRatio(const Function& f)
      : WeightedJs<T>(f.weight), log_weight(T(std::log(f.weight))) {}

  template <class V>
  FGAN_INLINE Jet<V> operator()(V v) const {
    const auto p = this->parts(v);
    const V bend = p.decayed.times(p.ratio_slope) - p.sigmoid;
    return {p.log_odds - (p.z + log_weight), p.ratio_slope, p.ratio_slope * bend, V{}, bend};
  }
};

// scale log(1 - w + w e^x), x = rate v: the family in terms of the log ratio.
template <class T>
struct LogMixture : Scaled<T> {
  static constexpr bool kCostly = true, kRare = true;
  T weight, complement;

  LogMixture() = default;
  explicit LogMixture(const Function& f)
      : Scaled<T>(f), weight(T(f.weight)), complement(T(f.complement)) {}

  template <class V>
  FGAN_INLINE Jet<V> operator()(V v) const {
    const V x = v * this->rate;
    const Exponential<V> grown(at_most(x, Format<T>::kDeepTail));
    const V value =
        logarithm(grown.times(weight) + complement, grown.minus_one() * weight).value() +
        at_least(x - Format<T>::kDeepTail, 0);
    const Exponential<V> decayed(-magnitude(x));
    const auto positive = x > 0;
    const V sum =
        positive ? decayed.times(complement) + weight : decayed.times(weight) + complement;
    const V share = weight / sum;
    return {x > Format<T>::kMax ? v * this->gain[1] : value * this->gain[0],
            positive ? share * this->gain[1] : decayed.times(share * this->gain[1]),
            decayed.times(share * (complement / sum) * this->gain[2])};
  }
};

}  // namespace fgan
