// The three dispatcher ops. Every public function, gradient and tangent is one call of one of them.
//
//   total  the sum over the tensors of sum(weight term(logits)), each divided by its size if `mean`
//   terms  for each tensor, upstream weight term^(order)(logits), divided likewise
//   stats  the fields of critic_stats
#pragma once

#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string_view>
#include <vector>

namespace fgan {

using at::Tensor;
using at::TensorList;
using Tensors = std::vector<Tensor>;
// Empty, or one entry for each tensor of logits.
using Weights = c10::List<std::optional<Tensor>>;

// The arguments that choose the term, in schema order.
#define FGAN_SPEC_PARAMETERS                                                         \
  std::string_view divergence, std::string_view role, int64_t real_count, bool mean, \
      double real_label, double fake_label, std::string_view critic
#define FGAN_SPEC_ARGUMENTS(from)                                                           \
  from divergence, from role, from real_count, from mean, from real_label, from fake_label, \
      from critic

template <class String>
struct SpecOf {
  String divergence;
  String role;         // "critic", or one of those of role_recipe
  int64_t real_count;  // for a critic, the first so many tensors are real and the rest fake
  bool mean;
  double real_label, fake_label;
  String critic;  // the divergence that trained the critic, or empty
};

using Spec = SpecOf<std::string_view>;

using TotalOp = Tensor(TensorList logits, const Weights& weights, FGAN_SPEC_PARAMETERS);
// `upstream` is empty, or has one tensor that broadcasts to each tensor of logits. Results are at
// least float32 unless `narrow`, which gives them the logits' dtype.
using TermsOp = Tensors(TensorList logits, const Weights& weights, TensorList upstream,
                        int64_t order, bool narrow, FGAN_SPEC_PARAMETERS);
using StatsOp = Tensors(TensorList logits, std::string_view divergence, int64_t real_count);

const c10::TypedOperatorHandle<TotalOp>& total_op();
const c10::TypedOperatorHandle<TermsOp>& terms_op();
const c10::TypedOperatorHandle<StatsOp>& stats_op();

// The same three in plain torch, for other devices and for orders beyond the kernels'.
const c10::TypedOperatorHandle<TotalOp>& plain_total_op();
const c10::TypedOperatorHandle<TermsOp>& plain_terms_op();
const c10::TypedOperatorHandle<StatsOp>& plain_stats_op();

// The dtype of a term of these logits.
inline at::ScalarType term_dtype(const Tensor& logits) {
  return logits.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

}  // namespace fgan
