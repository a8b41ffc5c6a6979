// A term is the function that one side of a loss applies to each logit: one shape, or a blend of
// two under a label; of the logit itself, or of the log ratio that it encodes.
#pragma once

#include "core/alpha.h"
#include "core/jeffrey.h"
#include "core/labelled.h"
#include "core/shapes.h"
#include "core/tabulated.h"
#include "core/weighted_js.h"

namespace fgan {

// A shape chosen at run time, as plain bytes that a kernel can take by value.
template <class T>
struct Curve {
  int shape;
  alignas(void*) T constants[14];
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
  static void prepare(const Function& function, Curve<T>& curve) {
    curve.shape = function.shape;
    const auto store = [&](const auto& shape) {
      static_assert(sizeof(shape) <= sizeof(curve.constants));
      memcpy(curve.constants, &shape, sizeof(shape));
    };
    int i = 0;
    static_cast<void>(((function.shape == i++ && (store(Shape<T>(function)), true)) || ...));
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
              SmoothedCrossEntropy, CrossEntropy, SquaredError, LabelledLine, Tabulated,
              JeffreyConjugate, JeffreyLogRatio, WeightedJsConjugate, WeightedJsLogRatio,
              LogMixture, AlphaConjugate, Log1pOverRate, SteepSoftplus, SteepCentredSoftplus>;

enum class Form {
  kSingle,  // parts[0]
  kBlend,   // parts[0] + parts[1]: the real loss and the fake loss, with a number label folded in
  kShares,  // y parts[0] + (1 - y) parts[1], for a tensor of labels y
};

// The parts take v + shift, or where there is a `ratio` its value, and then always in double.
struct Recipe {
  Form form = Form::kSingle;
  Function parts[2] = {};
  Function ratio = {};
  double shift = 0;
};

// A share of a part can be finite although the part overflows. It is then taken from a copy of the
// part that is this many times smaller, which serves shares down to the reciprocal.
template <class T>
inline constexpr T kShrink = T(kIsFloat<T> ? 0x1p100 : 0x1p900);

template <class T>
struct Term {
  Form form;
  T shift;
  Curve<T> parts[4];  // under kShares, the last two are the shrunk copies
  Curve<T> ratio;

  FGAN_INLINE bool is_composed() const { return !kIsFloat<T> && ratio.shape >= 0; }
};

template <class T>
Term<T> prepare(const Recipe& recipe) {
  Term<T> term{recipe.form, T(recipe.shift), {}, {}};
  Shapes::prepare(recipe.ratio, term.ratio);
  for (int i = 0; i < 2; ++i) {
    Function part = recipe.parts[i];
    Shapes::prepare(part, term.parts[i]);
    if (recipe.form != Form::kShares) continue;
    part.scale /= double(kShrink<T>), part.offset /= double(kShrink<T>);
    Shapes::prepare(part, term.parts[2 + i]);
  }
  return term;
}

// The time that an element takes, roughly, in units of a closed form in float.
template <class T>
int cost_of(const Term<T>& term) {
  bool costly = term.is_composed();
  Shapes::visit(term.parts[0], [&]<class Shape>(const Shape&) { costly |= Shape::kCostly; });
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
  return real == -fake && sum != sum ? (v > 0 ? fake : real) : sum;
}

// A zero weight drops the term, finite or not.
template <class V>
FGAN_INLINE V weigh(V term, V weight, V factor) {
  return weight == 0 ? V{} : term * weight * factor;
}

// One part's share under Form::kShares. `lift` is kShrink where the shrunk copy was used, else 1.
template <class V>
FGAN_INLINE V share_of(int part, V label, V term, V lift) {
  return weigh(term, (part == 0 ? label : 1 - label) * lift, splat<V>(1));
}

template <class V>
FGAN_OUTLINE Jet<V> jet_of(const Curve<double>& curve, V v) {
  Jet<V> jet{};
  Shapes::visit(curve, [&]<class Shape>(const Shape& shape) FGAN_INLINE_LAMBDA {
    if constexpr (!kTakesLabel<Shape>) jet = shape(v);
  });
  return jet;
}

// The chain rule for part(ratio(v)). It needs subnormal numbers: a ratio's slope reaches 2^-1025.
template <int Order, class V>
FGAN_INLINE V composed(const Curve<double>& part, const Curve<double>& ratio, V v) {
  using F = Format<double>;
  // At an infinite logit the rule reads 0 * inf, so derivatives are taken just short of it.
  const V x = Order == 0 ? v : at_most(at_least(v, -F::kMax), F::kMax);
  Jet<V> d{}, outer{x, {}, {}};
  FGAN_ROLLED  // one copy of every shape is all that a GPU's registers hold
      for (int stage = 0; stage < 2; ++stage) {
    d = outer;
    outer = jet_of(stage == 0 ? ratio : part, d.value);
  }

  // The outer shape exponentiates rate * d, so the rounding of both would be magnified |d| times.
  const auto scaled = reinterpret<Scaled<double>>(part.constants);
  const double rate = scaled.rate;
  const V head = upper_half(d.value);
  V lost = d.residual + ((head * rate - d.value * rate) + (d.value - head) * rate) / rate;
  lost = magnitude(lost) < 0x1p-30 ? lost : V{};
  const auto corrected = [&](V y, V slope)
                             FGAN_INLINE_LAMBDA { return is_finite(slope) ? y + slope * lost : y; };
  if constexpr (Order == 0) return corrected(outer.value, outer.slope);

  // Where an exponential overflows, the ratio's slope joins it in the exponent.
  const Logarithm<V> log = logarithm(d.slope * 0x1p128);
  const V octaves = log.exponent - 128;
  const Exponential<V> joint(mul_add(octaves, F::kLn2Hi, d.value * rate),
                             mul_add(octaves, F::kLn2Lo, mul_add(lost, rate, log.rest)));
  const double ceiling = part.shape == Shapes::index<Tabulated>() ? kInfinity : F::kMax;
  const auto far = magnitude(outer.slope) + magnitude(outer.curvature) > ceiling;
  const V slope =
      far ? joint.times(scaled.gain[1]) : corrected(outer.slope, outer.curvature) * d.slope;
  const V growth = (far ? splat<V>(rate) : outer.curvature / outer.slope) * d.slope + d.bend;
  if constexpr (Order == 1) {
    // The limit at infinity follows from the power of v that the slope grows with.
    const V power = is_finite(v) ? V{} : growth * x;
    return (d.slope == 0 || power < -0x1p-30) ? V{} : power > 0x1p-30 ? slope * kInfinity : slope;
  }
  const V bent = outer.curvature * d.slope * d.slope;
  const V near = is_finite(bent) ? bent + slope * d.bend : bent;
  return d.slope == 0 ? V{} : far ? joint.times(growth * scaled.gain[1]) : near;
}

}  // namespace fgan
