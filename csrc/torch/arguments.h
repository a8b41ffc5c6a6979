// The chain rule of the ops, in terms of `terms` at the next order.
#pragma once

#include <ATen/TensorOperators.h>

#include <algorithm>

#include "torch/ops.h"

namespace fgan {

// The arguments of a call of `terms`; `total` is the sum of its results at order 0.
struct Arguments {
  TensorList logits;
  const Weights& weights;
  TensorList upstream;
  int64_t order;
  Spec spec;

  bool needs_gradient(size_t i) const {
    return logits[i].requires_grad() || (!upstream.empty() && upstream[i].requires_grad());
  }

  // compute(arguments, companions) on the logits whose companion is defined. The other results
  // are undefined.
  template <class Compute>
  Tensors where_defined(TensorList companions, Compute compute) const {
    if (std::ranges::all_of(companions, &Tensor::defined)) return compute(*this, companions);
    Tensors results(logits.size()), some_logits, some_companions;
    Weights some_weights;
    Spec some = spec;
    some.real_count = 0;
    for (size_t i = 0; i < logits.size(); ++i) {
      if (!companions[i].defined()) continue;
      some_logits.push_back(logits[i]);
      some_companions.push_back(companions[i]);
      if (!weights.empty()) some_weights.push_back(weights.get(i));
      some.real_count += int64_t(i) < spec.real_count;
    }
    if (some_logits.empty()) return results;
    Tensors computed = compute({some_logits, some_weights, {}, order, some}, some_companions);
    for (size_t i = 0, next = 0; i < logits.size(); ++i) {
      if (companions[i].defined()) results[i] = std::move(computed[next++]);
    }
    return results;
  }

  // factors[i] weight[i] term^(order + raise)(logits[i]), in one call.
  Tensors scaled(TensorList factors, int raise, bool narrow) const {
    return where_defined(factors, [&](const Arguments& some, TensorList their_factors) {
      return terms_op().call(some.logits, some.weights, their_factors, order + raise, narrow,
                             FGAN_SPEC_ARGUMENTS(some.spec.));
    });
  }

  // The derivative by the logits, along `directions`.
  Tensors along_logits(Tensors directions, bool narrow) const {
    for (size_t i = 0; i < upstream.size(); ++i) {
      // Widened first, so that a half gradient is still rounded only once.
      if (directions[i].defined())
        directions[i] = directions[i].to(term_dtype(logits[i])) * upstream[i];
    }
    return scaled(directions, 1, narrow);
  }

  // The gradients of the logits and then of the upstream tensors, where `wanted`. `total` has
  // one incoming gradient for all its tensors.
  template <class Wanted>
  Tensors gradients(const Tensors& incoming, Wanted wanted) const {
    const size_t count = logits.size();
    const auto select = [&](size_t first) {
      Tensors selected(count);
      for (size_t i = 0; i < count; ++i) {
        if (wanted(first + i)) selected[i] = incoming[incoming.size() == 1 ? 0 : i];
      }
      return selected;
    };
    Tensors results = along_logits(select(0), true);
    if (upstream.empty()) return results;
    Tensors of_upstream = scaled(select(count), 0, false);
    for (size_t i = 0; i < count; ++i) {
      Tensor& gradient = results.emplace_back(std::move(of_upstream[i]));
      if (gradient.defined()) {
        gradient =
            gradient.sum_to_size_symint(upstream[i].sym_sizes()).to(upstream[i].scalar_type());
      }
    }
    return results;
  }
};

}  // namespace fgan
