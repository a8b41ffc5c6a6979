// One call of an op, checked and translated for the kernels.
#pragma once

#include <c10/util/SmallVector.h>

#include <string>

#include "core/recipe.h"
#include "core/totals.h"
#include "torch/ops.h"

namespace fgan {

Dtype dtype_of(at::ScalarType type);

inline bool is_supported_float(at::ScalarType type) {
  return type == at::kFloat || type == at::kDouble || type == at::kBFloat16 || type == at::kHalf;
}

inline std::string python_name(at::ScalarType type) {
  return std::string(c10::getDtypeNames(type).first);
}

// What the user called an operand, for error messages.
std::string argument_name(const Arguments& arguments, int kind, size_t index);

// The recipes of a Choice, for the real and the fake side.
class Recipes {
 public:
  // `labelled` says which sides have tensors of labels.
  Recipes(const Choice& term, c10::Device device, std::array<bool, 2> labelled = {},
          int64_t label_order = 0);

  // Calls run(job) with the job in the arithmetic type that it needs.
  template <class Run>
  void with_job(bool has_double, Run run) const {
    has_double || needs_double(sides_[0]) || needs_double(sides_[1]) ? run(job<double>())
                                                                     : run(job<float>());
  }

 private:
  template <class T>
  Job<T> job() const {
    return {{prepare<T>(sides_[0]), prepare<T>(sides_[1])}, rounded_down<T>(threshold_)};
  }

  Recipe sides_[2];
  double threshold_;
};

// Checks everything, on symbolic shapes too.
class Call {
 public:
  explicit Call(const Arguments& arguments);

  c10::Device device() const { return arguments_.logits[0].device(); }
  at::ScalarType result_dtype() const { return has_double_ ? at::kDouble : at::kFloat; }

  // A float64 label keeps its precision, or 1 - y would lose it.
  template <class Run>
  void with_job(Run run) const {
    recipes_.with_job(has_double_ || has_double_label_, run);
  }

  // The memory of every tensor. `outputs` is empty, or has a dense tensor for each.
  std::span<const Segment> describe(TensorList outputs);

  Results results(TensorList scalars) const;

 private:
  // Returns which sides have labels.
  std::array<bool, 2> check_tensors();

  const Arguments& arguments_;
  bool has_double_ = false, has_double_label_ = false;
  std::array<bool, 2> labelled_;
  Recipes recipes_;
  c10::SmallVector<Segment, 16> segments_;
  Tensors copies_;  // operands that the kernels cannot read in place
};

}  // namespace fgan
