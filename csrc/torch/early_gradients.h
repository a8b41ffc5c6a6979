// On the CPU, a reduced loss forms its gradients in the forward pass whenever its upstream gradient
// can be guessed. That shares the exponentials and saves a pass over memory.
//
// After a wrong guess they are computed again in the same memory. Scaling them instead would round
// twice and lose what had underflowed, and a repeated backward would give other bits.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "torch/arguments.h"
#include "torch/cpu.h"
#include "torch/forecast.h"

namespace fgan {

class EarlyGradients {
 public:
  EarlyGradients() = default;
  explicit EarlyGradients(const Arguments& arguments)
      : forecast_(suit(arguments) ? &Forecast::next(arguments) : nullptr),
        guess_(forecast_ ? forecast_->claim() : 0) {}

  bool has_guess() const { return guess_ != 0; }

  // As the op `total`.
  Tensor total(const Arguments& arguments) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const Tensor guess = cpu().scalar(at::kDouble);
    *guess.mutable_data_ptr<double>() = guess_;
    const Shared upstream(arguments.logits.size(), guess);
    Call call(arguments.logits, arguments.weights, upstream, arguments.spec);
    gradients_.reserve(arguments.logits.size());
    for (const Tensor& v : arguments.logits) {
      gradients_.push_back(v.requires_grad() ? cpu().like(v, v.scalar_type()) : Tensor());
    }
    Tensor result = cpu().scalar(call.result_dtype());
    cpu().sum(call, result, gradients_);
    return result;
  }

  // Tells the forecast the upstream gradient, and gives the gradients away, once. Empty if backward
  // has to go through the dispatcher after all.
  template <class Wanted>
  Tensors take(const Arguments& arguments, const Tensor& upstream, Wanted wanted) {
    Tensors gradients = std::exchange(gradients_, {});
    if (!forecast_ || c10::GradMode::is_enabled() || !is_plain(upstream)) return {};
    const at::AutoDispatchBelowADInplaceOrView guard;
    const double factor = upstream.item<double>();
    forecast_->observe(factor);
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!wanted(i)) gradients[i].reset();
    }
    // Assigning to `.data` can change a saved tensor's shape or device unnoticed.
    const auto fits = [](const Tensor& gradient, const Tensor& v) {
      return !gradient.defined() || (is_plain(v) && gradient.sizes() == v.sizes());
    };
    if (!std::ranges::equal(gradients, arguments.logits, fits)) return {};
    if (factor == guess_) return gradients;
    return arguments.where_defined(gradients, [&](const Arguments& some, TensorList outputs) {
      const Shared shared(outputs.size(), upstream);
      Call call(some.logits, some.weights, shared, some.spec);
      cpu().map(call, 1, outputs);
      return outputs.vec();
    });
  }

 private:
  using Shared = c10::SmallVector<Tensor, 16>;

  static Cpu cpu() { return Cpu(at::kCPU); }

  static bool suit(const Arguments& arguments) {
    const TensorList logits = arguments.logits;
    // Beside a float64 constant the sum is in double, while backward would be in float.
    const auto alike = [&](const Tensor& v) {
      return is_plain(v) && has_distinct_strides(v) && term_dtype(v) == term_dtype(logits[0]);
    };
    const auto plain = [](const std::optional<Tensor>& weight) {
      return !weight || is_plain(*weight);
    };
    return c10::GradMode::is_enabled() && std::ranges::all_of(logits, alike) &&
           std::ranges::any_of(logits, &Tensor::requires_grad) &&
           std::all_of(arguments.weights.begin(), arguments.weights.end(), plain) &&
           !at::SavedTensorDefaultHooks::get_hooks();  // as in checkpointing, which saves memory
  }

  // Nothing between autograd and the kernel has to see an op on this tensor.
  static bool is_plain(const Tensor& x) {
    return x.defined() && x.is_cpu() && !at::isTensorSubclassLike(x) && !x.is_neg() &&
           !x._is_zerotensor() && !x._fw_grad(0).defined();
  }

  // Otherwise the gradient's layout, and with it the order of the sum, could differ from the
  // logits'.
  static bool has_distinct_strides(const Tensor& v) {
    if (v.is_non_overlapping_and_dense()) return true;
    c10::SmallVector<int64_t, 8> seen{0};
    for (int64_t dim = 0; dim < v.dim(); ++dim) {
      if (v.size(dim) == 1) continue;
      if (std::ranges::count(seen, v.stride(dim))) return false;
      seen.push_back(v.stride(dim));
    }
    return true;
  }

  Forecast* forecast_ = nullptr;  // null where early gradients do not suit
  double guess_ = 0;
  Tensors gradients_;  // undefined for logits that need none
};

}  // namespace fgan
