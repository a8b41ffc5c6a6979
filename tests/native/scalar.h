// A term of one logit, straight from the mathematics in csrc/core.
#pragma once

#include "core/term.h"

namespace fgan {

template <int Order, class T>
T scalar_term(const Term<T>& term, T logit, T label) {
  const T v = logit - (0 - term.shift);
  const auto part = [&](int which) {
    if constexpr (!kIsFloat<T>) {
      if (term.is_composed()) return composed<Order>(term.parts[which], term.ratio, v);
    }
    T y = 0;
    Shapes::visit(term.parts[which], [&](const auto& shape) {
      y = derivative<Order>(evaluate(shape, v, [=] { return label; }));
    });
    return y;
  };
  if (term.form == Form::kSingle) return part(0);
  if (term.form == Form::kBlend) return blend(v, part(0), part(1));
  return blend(v, share_of(0, label, part(0), T(1)), share_of(1, label, part(1), T(1)));
}

template <class T>
T scalar_term(const Term<T>& term, int order, T v, T label = 0) {
  return (order == 0   ? scalar_term<0, T>
          : order == 1 ? scalar_term<1, T>
                       : scalar_term<2, T>)(term, v, label);
}

}  // namespace fgan
