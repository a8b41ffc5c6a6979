// Just enough algebra for the catalogue to read as mathematics. What a shape cannot express, such
// as of<Exp>(v) + 1, of<Exp>(v - 1) or of<Tanh>(2 * v), does not compile.
#pragma once

#include "core/term.h"

namespace fgan {

template <template <class> class Shape>
struct Of : Function {
  constexpr Of() : Function{.shape = Shapes::index<Shape>()} {}
};

// rate v
struct Multiple : Of<Linear> {};
struct Logit : Multiple {};
inline constexpr Logit v{};

template <class F>
concept Expression = std::is_base_of_v<Function, F>;

template <Expression F>
constexpr auto operator*(double factor, const F& f) {
  std::conditional_t<std::is_same_v<F, Logit>, Multiple, F> product = f;
  product.scale *= factor, product.offset *= factor;
  return product;
}

constexpr auto operator-(const Expression auto& f) {
  return -1 * f;
}

constexpr auto operator/(const Expression auto& f, double divisor) {
  return 1 / divisor * f;
}

template <template <class> class Shape>
  requires(Shape<float>::kTakesOffset)
constexpr Of<Shape> operator+(Of<Shape> f, double offset) {
  f.offset += offset;
  return f;
}

template <template <class> class Shape>
  requires(Shape<float>::kTakesOffset)
constexpr Of<Shape> operator-(const Of<Shape>& f, double offset) {
  return f + -offset;
}

template <template <class> class Shape>
constexpr Of<Shape> of(const Logit&) {
  return {};
}

template <template <class> class Shape>
  requires(Shape<float>::kTakesRate)
constexpr Of<Shape> of(const Multiple& argument) {
  Of<Shape> f;
  f.rate = argument.scale;
  return f;
}

constexpr Of<Parabola> parabola(double first_root, double second_root) {
  Of<Parabola> f;
  f.roots[0] = first_root, f.roots[1] = second_root;
  return f;
}

template <template <class> class Shape>
constexpr Of<Shape> weighted(Of<Shape> f, double weight, double complement) {
  f.weight = weight, f.complement = complement;
  return f;
}

// (1 + rate y) v - weight y
constexpr Of<LabelledLine> labelled_line(double rate, double weight) {
  Of<LabelledLine> f;
  f.rate = rate, f.weight = weight;
  return f;
}

template <template <class> class Shape>
constexpr bool is(const Function& f) {
  return f.shape == Shapes::index<Shape>();
}

}  // namespace fgan
