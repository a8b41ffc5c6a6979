// A term is the function that one side of a loss applies to each logit: one shape, a blend of
// two under a soft label, or one shape of another.
#pragma once

#include "core/alpha.h"
#include "core/jeffrey.h"
#include "core/shapes.h"
#include "core/weighted_js.h"

namespace fgan {

// A shape chosen at run time, as plain bytes that a kernel can take by value.
template <class T>
struct Curve {
  int shape;
  T constants[12];
};

template <template <class> class... Shape>
struct ShapeList {
  template <template <class> class Wanted>
  static constexpr int index() {
    int found = 0;
    static_cast<void>(((std::is_same_v<Shape<float>, Wanted<float>> || (++found, false)) || ...));
    return found;
  }

  template <class T>
  static Curve<T> prepare(const Formula& formula) {
    Curve<T> curve{formula.shape, {}};
    const auto store = [&](const auto& shape) {
      static_assert(sizeof(shape) <= sizeof(curve.constants));
      memcpy(curve.constants, &shape, sizeof(shape));
    };
    int i = 0;
    static_cast<void>(((formula.shape == i++ && (store(Shape<T>(formula)), true)) || ...));
    return curve;
  }

  // Calls visitor(shape). Loops go inside the visitor, so the choice is made once per loop.
  template <class T, class Visitor>
  FGAN_INLINE static void visit(const Curve<T>& curve, Visitor&& visitor) {
    const int shape = curve.shape;
    int i = 0;
    static_cast<void>(
        ((shape == i++ && (visitor(reinterpret<Shape<T>>(curve.constants)), true)) || ...));
  }
};

using Shapes =
    ShapeList<Softplus, Linear, Parabola, Hinge, Exp, Expm1, CentredSoftplus, Tanh, Expm1PlusLinear,
              JeffreyConjugate, JeffreyLogRatio, WeightedJsConjugate, WeightedJsLogRatio,
              LogMixture, AlphaAboveConjugate, Log1p, AlphaBelowConjugate, AlphaBelowLogRatio>;

enum class Form {
  kSingle,    // first(v)
  kBlend,     // first(v) + second(v): the real loss and the fake loss, with their labels
  kComposed,  // first(second(v)), second a log ratio; always computed in double
};

template <class Part>
struct TermOf {
  Form form;
  Part first, second;
};

using Recipe = TermOf<Formula>;
template <class T>
using Term = TermOf<Curve<T>>;

template <class T>
Term<T> prepare(const Recipe& recipe) {
  return {recipe.form, Shapes::prepare<T>(recipe.first), Shapes::prepare<T>(recipe.second)};
}

// The time that an element takes, roughly, in units of a closed form in float.
template <class T>
int cost_of(const Term<T>& term) {
  bool costly = term.form == Form::kComposed;
  Shapes::visit(term.first, [&]<class Shape>(const Shape&) { costly |= Shape::kCostly; });
  return (costly ? 4 : 1) * (term.form == Form::kSingle ? 1 : 2) * (kIsFloat<T> ? 1 : 2);
}

inline constexpr int kMaxOrder = 2;

template <int Order, class V>
FGAN_INLINE V derivative(const Jet<V>& jet) {
  return Order == 0 ? jet.value : Order == 1 ? jet.slope : jet.curvature;
}

// Where both parts are infinite the one on the logit's wrong side dominates, since b' = (p/q) a'.
template <class V>
FGAN_INLINE V blend(V v, V real, V fake) {
  const V sum = real + fake;
  return sum == sum ? sum : v > 0 ? fake : real;
}

// A zero weight drops the term, finite or not.
template <class V>
FGAN_INLINE V weigh(V term, V weight, V factor) {
  return weight == 0 ? V{} : term * weight * factor;
}

template <class V>
FGAN_OUTLINE Jet<V> jet_of(const Curve<double>& curve, V v) {
  Jet<V> jet{};
  Shapes::visit(curve, [&](const auto& shape) FGAN_INLINE_LAMBDA { jet = shape(v); });
  return jet;
}

// The chain rule for Form::kComposed.
template <int Order, class V>
FGAN_INLINE V composed(const Term<double>& term, V v) {
  constexpr double kMax = Format<double>::kMax;
  // At an infinite logit the rule reads 0 * inf, so derivatives are taken just short of it.
  Jet<V> d{}, outer{Order == 0 ? v : at_most(at_least(v, -kMax), kMax), {}, {}};
  FGAN_ROLLED  // one copy of every shape is all that a GPU's registers hold
      for (int stage = 0; stage < 2; ++stage) {
    d = outer;
    outer = jet_of(stage == 0 ? term.second : term.first, d.value);
  }

  // The outer shape exponentiates rate * d, so the rounding of both would be magnified |d| times.
  const double rate = reinterpret<Scaled<double>>(term.first.constants).rate;
  const V head = upper_half(d.value);
  const V lost = d.residual + ((head * rate - d.value * rate) + (d.value - head) * rate) / rate;
  const auto corrected = [&](V y, V slope) FGAN_INLINE_LAMBDA {
    return (is_finite(slope * lost) && magnitude(lost) < 0x1p-30) ? y + slope * lost : y;
  };
  const auto product = [](V of_outer, V of_inner)
                           FGAN_INLINE_LAMBDA { return of_inner == 0 ? V{} : of_outer * of_inner; };
  if constexpr (Order == 0) return corrected(outer.value, outer.slope);
  const V slope = corrected(outer.slope, outer.curvature);
  if constexpr (Order == 1) return product(slope, d.slope);
  const V bent = product(product(outer.curvature, d.slope), d.slope);
  return is_finite(bent) ? bent + product(slope, d.curvature) : bent;
}

}  // namespace fgan
