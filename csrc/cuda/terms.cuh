// A term, applied to the elements of one lane. The shape is chosen by a branch that the whole warp
// takes alike.
#pragma once

#include "core/term.h"
#include "cuda/tile.cuh"

namespace fgan::cuda {

// What apply_term computes in place of an order, for pairwise_loss.
inline constexpr int kValueAndSlope = -1;

template <class T>
struct ValueAndSlope {
  T value, slope;
};

template <int Order, class T>
using Result = std::conditional_t<Order == kValueAndSlope, ValueAndSlope<T>, T>;

// of(std::integral_constant) for the order, or for both.
template <int Order, class Of>
__device__ __forceinline__ auto for_order(Of of) {
  using Zero = std::integral_constant<int, 0>;
  if constexpr (Order == kValueAndSlope) {
    return ValueAndSlope<decltype(of(Zero{}))>{of(Zero{}), of(std::integral_constant<int, 1>{})};
  } else {
    return of(std::integral_constant<int, Order>{});
  }
}

// y[i] = f(v[i], label[i])
template <int Unroll, class T, class Y, class F>
__device__ __forceinline__ void transform(T (&v)[kPerLane], T (&label)[kPerLane], Y (&y)[kPerLane],
                                          F f) {
  FGAN_UNROLL(Unroll)
  for (int round = 0; round < kPerLane; ++round) {
    shift_in(y, f(v[0], label[0]));
    shift_in(v, v[0]);
    shift_in(label, label[0]);
  }
}

template <int Order, class T>
__device__ __forceinline__ void apply_term(const Term<T>& term, const T (&logits)[kPerLane],
                                           T (&label)[kPerLane], Result<Order, T> (&y)[kPerLane]) {
  T v[kPerLane];
  FGAN_UNROLL(kPerLane)
  for (int i = 0; i < kPerLane; ++i) v[i] = logits[i] - (0 - term.shift);  // keeps -0
  Result<Order, T> real[kPerLane] = {};
  unsigned overflowed = 0;  // the slots that take the part's shrunk copy
  FGAN_UNROLL(1)
  for (int part = 0;;) {
    const Curve<T>& curve = term.parts[overflowed ? 2 + part : part];
    // Only shares are ever redone, and then in part.
    Result<Order, T> redone[kPerLane] = {};
    auto& found = Order == kValueAndSlope ? y : redone;
    if (term.is_composed()) {
      if constexpr (!kIsFloat<T>) {
        transform<1>(v, label, found, [&](T x, T) {
          return for_order<Order>(
              [&](auto order) { return composed<order>(curve, term.ratio, x); });
        });
      }
    } else {
      Shapes::visit(curve, [&]<class Shape>(const Shape& shape) {
        if constexpr (Order != kValueAndSlope || !kTakesLabel<Shape>) {
          constexpr bool kHot = kIsFloat<T> && Order < 2 && !Shape::kCostly;
          transform<kHot ? kPerLane : 1>(v, label, found, [&](T x, T its_label) {
            const Jet<T> jet = evaluate(shape, x, [=] { return its_label; });
            return for_order<Order>([&](auto order) { return derivative<order>(jet); });
          });
        }
      });
    }
    FGAN_UNROLL(kPerLane)
    for (int i = 0; i < kPerLane; ++i) y[i] = !overflowed || overflowed >> i & 1 ? found[i] : y[i];
    if (term.form == Form::kSingle) return;

    if constexpr (Order != kValueAndSlope) {
      if (term.form == Form::kShares) {
        if (!overflowed) {
          FGAN_UNROLL(kPerLane)
          for (int i = 0; i < kPerLane; ++i) overflowed |= unsigned{!is_finite(y[i])} << i;
          if (overflowed) continue;
        }
        FGAN_UNROLL(kPerLane)
        for (int i = 0; i < kPerLane; ++i) {
          y[i] = share_of(part, label[i], y[i], overflowed >> i & 1 ? kShrink<T> : T(1));
        }
        overflowed = 0;
      }
    }
    if (part++ == 1) break;
    FGAN_UNROLL(kPerLane)
    for (int i = 0; i < kPerLane; ++i) real[i] = y[i];
  }
  FGAN_UNROLL(kPerLane)
  for (int i = 0; i < kPerLane; ++i) {
    if constexpr (Order == kValueAndSlope) {
      y[i] = {blend(v[i], real[i].value, y[i].value), blend(v[i], real[i].slope, y[i].slope)};
    } else {
      y[i] = blend(v[i], real[i], y[i]);
    }
  }
}

}  // namespace fgan::cuda
