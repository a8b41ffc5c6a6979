// A term of one logit, straight from the mathematics in csrc/core.
#pragma once

#include "core/term.h"

namespace fgan {

template <int Order, class T>
T scalar_term(const Term<T>& term, T v) {
  if constexpr (!kIsFloat<T>) {
    if (term.form == Form::kComposed) return composed<Order>(term, v);
  }
  const auto part = [v](const Curve<T>& curve) {
    T y = 0;
    Shapes::visit(curve, [&](const auto& shape) { y = derivative<Order>(shape(v)); });
    return y;
  };
  return term.form == Form::kSingle ? part(term.first)
                                    : blend(v, part(term.first), part(term.second));
}

template <class T>
T scalar_term(const Term<T>& term, int order, T v) {
  return order == 0   ? scalar_term<0>(term, v)
         : order == 1 ? scalar_term<1>(term, v)
                      : scalar_term<2>(term, v);
}

}  // namespace fgan
