// One call of an op, checked and translated for the kernels.
#pragma once

#include <c10/util/SmallVector.h>

#include <string>

#include "core/catalogue.h"
#include "core/totals.h"
#include "torch/ops.h"

namespace fgan {

// What the user called tensor `index`, or its weight, for error messages.
std::string argument_name(const Spec& spec, size_t index, size_t count, bool weight = false);

// Checks everything, on symbolic shapes too.
class Call {
 public:
  Call(TensorList logits, const Weights& weights, TensorList upstream, const Spec& spec);

  c10::Device device() const { return logits_[0].device(); }
  at::ScalarType result_dtype() const { return has_double_ ? at::kDouble : at::kFloat; }
  at::ScalarType out_dtype(size_t index, bool narrow) const {
    return narrow ? logits_[index].scalar_type() : term_dtype(logits_[index]);
  }

  // Calls run(job) with the job in the arithmetic type that the call needs.
  template <class Run>
  void with_job(Run run) const {
    has_double_ || needs_double(recipes_[0]) || needs_double(recipes_[1]) ? run(job<double>())
                                                                          : run(job<float>());
  }

  // The memory of every tensor. `outputs` is empty, or has a dense or undefined tensor for each.
  std::span<const Segment> describe(TensorList outputs);

  Results results(TensorList scalars) const;

 private:
  template <class T>
  Job<T> job() const {
    return {{prepare<T>(recipes_[0]), prepare<T>(recipes_[1])}, rounded_down<T>(threshold_)};
  }

  void check_tensors();

  TensorList logits_, upstream_;
  const Weights& weights_;
  Spec spec_;
  Recipe recipes_[2];
  double threshold_;
  bool has_double_ = false;
  c10::SmallVector<Segment, 16> segments_;
  Tensors copies_;  // operands that the kernels cannot read in place
};

}  // namespace fgan
