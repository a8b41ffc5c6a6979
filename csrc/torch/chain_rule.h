// The derivatives of terms_of by each of its operands, which are calls of terms_of again. Those of
// total_of follow, as it is the sum of terms_of at order 0.
#pragma once

#include <ATen/TensorOperators.h>
#include <c10/util/SmallVector.h>

#include <algorithm>

#include "torch/ops.h"

namespace fgan {

// Owns the tensors of a copy of some Arguments.
class Operands {
 public:
  // Takes pick(kind, i) as operand i, for each kind that has any; with `keep`, only where that is
  // defined.
  template <class Pick>
  Operands(const Arguments& like, const std::array<size_t, kKinds>& counts, Pick pick,
           TensorList keep = {})
      : arguments(like) {
    for (int kind = 0; kind < kKinds; ++kind) {
      if (counts[kind] && (kind == kWeight || kind == kLabel))
        optionals_[kind - kWeight] = Optionals();
      for (size_t i = 0; i < counts[kind]; ++i) {
        if (!keep.empty() && !keep[i].defined()) {
          arguments.real_count -= kind == kLogits && int64_t(i) < like.real_count;
          continue;
        }
        Tensor x = pick(kind, i);
        if (kind == kLogits || kind == kUpstream) {
          dense_[kind == kUpstream].push_back(std::move(x));
        } else {
          optionals_[kind - kWeight].push_back(x.defined() ? Optional(std::move(x)) : std::nullopt);
        }
      }
    }
    arguments.logits = dense_[0], arguments.upstream = dense_[1];
    arguments.weights = &optionals_[0], arguments.labels = &optionals_[1];
  }

  Operands(const Operands&) = delete;

  Arguments arguments;

 private:
  c10::SmallVector<Tensor, 16> dense_[2];
  Optionals optionals_[2] = {none(), none()};
};

inline std::array<size_t, kKinds> counts_of(const Arguments& arguments) {
  return {arguments.count_of(kLogits), arguments.count_of(kWeight), arguments.count_of(kLabel),
          arguments.count_of(kUpstream)};
}

// Each result's derivative by its operand of this kind, times its direction. It is undefined where
// the direction is.
inline Tensors along(Arguments arguments, int kind, Tensors directions, bool narrow = false) {
  if (std::ranges::none_of(directions, &Tensor::defined)) return directions;
  for (size_t i = 0; kind != kUpstream && i < arguments.upstream.size(); ++i) {
    // Widened first, so that a half gradient is still rounded only once.
    Tensor& direction = directions[i];
    if (direction.defined())
      direction = direction.to(term_dtype(arguments.logits[i])) * arguments.upstream[i];
  }
  arguments.upstream = directions, arguments.narrow = narrow;
  arguments.order += kind == kLogits, arguments.label_order += kind == kLabel;
  if (kind == kWeight) arguments.weights = &none();
  if (std::ranges::all_of(directions, &Tensor::defined)) return terms_op()(arguments);

  const auto pick = [&](int of, size_t i) { return arguments.operand(of, i); };
  Tensors computed =
      terms_op()(Operands(arguments, counts_of(arguments), pick, directions).arguments);
  for (size_t i = 0, next = 0; i < directions.size(); ++i) {
    if (directions[i].defined()) directions[i] = std::move(computed[next++]);
  }
  return directions;
}

// The gradients of the operands, kind after kind, where wanted(their place). total_of has one
// incoming gradient for all its tensors.
template <class Wanted>
Tensors gradients(const Arguments& arguments, const Tensors& incoming, Wanted wanted) {
  Tensors results;
  for (int kind = 0; kind < kKinds; ++kind) {
    Tensors directions(arguments.count_of(kind));
    for (size_t i = 0; i < directions.size(); ++i) {
      if (wanted(results.size() + i)) directions[i] = incoming[incoming.size() == 1 ? 0 : i];
    }
    if (kind == kLogits) {
      results = along(arguments, kind, std::move(directions), /*narrow=*/true);
    } else if (!directions.empty()) {
      size_t i = 0;
      for (const Tensor& each : along(arguments, kind, std::move(directions))) {
        const Tensor x = arguments.operand(kind, i++);
        results.push_back(
            each.defined() ? each.sum_to_size_symint(x.sym_sizes()).to(x.scalar_type()) : each);
      }
    }
  }
  return results;
}

// The tangent of each result, undefined where it is zero.
inline Tensors tangents(const Arguments& dual) {
  const auto tangent_of = [&](int kind, size_t i) {
    const Tensor x = dual.operand(kind, i);
    return x.defined() ? x._fw_grad(0) : x;
  };
  const Operands primal(dual, counts_of(dual), [&](int kind, size_t i) {
    const Tensor x = dual.operand(kind, i);
    return tangent_of(kind, i).defined() ? x._fw_primal(0) : x;
  });
  Tensors results(dual.logits.size());
  for (int kind = 0; kind < kKinds; ++kind) {
    Tensors directions(results.size());
    for (size_t i = 0; i < results.size(); ++i) directions[i] = tangent_of(kind, i);
    const Tensors more = along(primal.arguments, kind, std::move(directions));
    for (size_t i = 0; i < results.size(); ++i) {
      if (more[i].defined()) results[i] = results[i].defined() ? results[i] + more[i] : more[i];
    }
  }
  return results;
}

}  // namespace fgan
