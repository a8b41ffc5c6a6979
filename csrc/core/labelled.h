// Losses under a label y that are cheaper or more exact than a blend of their two sides. Those
// marked kTakesLabel get a label with each logit.
#pragma once

#include "core/shapes.h"

namespace fgan {

template <class Shape>
inline constexpr bool kTakesLabel = requires { requires Shape::kTakesLabel; };

// y softplus(-v) + (1 - y) softplus(v), from one exponential.
template <class V>
FGAN_INLINE Jet<V> cross_entropy(V v, V y, V complement) {
  const Logistic<V> s(v);
  const auto positive = v > 0;
  const V wrong = positive ? complement : y, right = positive ? y : complement;
  const V outward = divide_by_moderate(mul_add(-right, s.e, wrong), 1 + s.e);
  return {mul_add(wrong == 0 ? V{} : magnitude(v), wrong, log1p_unit(s.e)),
          positive ? outward : -outward, s.density()};
}

template <class T>
struct SmoothedCrossEntropy {
  static constexpr bool kCostly = false;
  T label, complement;

  SmoothedCrossEntropy() = default;
  explicit SmoothedCrossEntropy(const Function& f)
      : label(T(f.weight)), complement(T(f.complement)) {}

  template <class V>
  FGAN_INLINE Jet<V> operator()(V v) const {
    return cross_entropy(v, splat<V>(label), splat<V>(complement));
  }
};

template <class T>
struct CrossEntropy {
  static constexpr bool kCostly = false, kTakesLabel = true;

  CrossEntropy() = default;
  explicit CrossEntropy(const Function&) {}

  template <class V>
  FGAN_INLINE Jet<V> operator()(V v, V y) const {
    return cross_entropy(v, y, 1 - y);
  }
};

// (v - y)^2
template <class T>
struct SquaredError {
  static constexpr bool kCostly = false, kCheap = true, kTakesLabel = true;

  SquaredError() = default;
  explicit SquaredError(const Function&) {}

  template <class V>
  FGAN_INLINE Jet<V> operator()(V v, V y) const {
    const V error = v - y;
    return {error * error, 2 * error, splat<V>(2)};
  }
};

// scale ((1 + rate y) v - weight y)
template <class T>
struct LabelledLine {
  static constexpr bool kCostly = false, kCheap = true, kTakesLabel = true;
  T scale, rate, weight;

  LabelledLine() = default;
  explicit LabelledLine(const Function& f)
      : scale(T(f.scale)), rate(T(f.rate)), weight(T(f.weight)) {}

  template <class V>
  FGAN_INLINE Jet<V> operator()(V v, V y) const {
    const V slope = mul_add(y, rate, 1);
    // A level line keeps its value at infinity.
    const V x = slope == 0 ? at_most(at_least(v, -1), 1) : v;
    return {mul_add(x, slope, y * -weight) * scale, slope * scale, V{}};
  }
};

// label() is called only by the shapes that take one.
template <class Shape, class V, class Label>
FGAN_INLINE Jet<V> evaluate(const Shape& shape, V v, Label label) {
  if constexpr (kTakesLabel<Shape>) {
    return shape(v, label());
  } else {
    return shape(v);
  }
}

}  // namespace fgan
