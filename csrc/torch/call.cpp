#include "torch/call.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_like.h>

#include <stdexcept>

namespace fgan {
namespace {

bool is_supported_float(at::ScalarType type) {
  return type == at::kFloat || type == at::kDouble || type == at::kBFloat16 || type == at::kHalf;
}

std::string python_name(at::ScalarType type) {
  return std::string(c10::getDtypeNames(type).first);
}

Dtype dtype_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kDouble: return Dtype::kFloat64;
    case at::kFloat: return Dtype::kFloat32;
    case at::kBFloat16: return Dtype::kBfloat16;
    case at::kHalf: return Dtype::kFloat16;
    default: return Dtype::kBool;
  }
}

std::span<const int64_t> span_of(at::IntArrayRef values) {
  return {values.data(), values.size()};
}

View view_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.const_data_ptr(), dtype_of(tensor), span_of(tensor.sizes()),
          span_of(tensor.strides()), true};
}

Tensor weight_at(const Weights& weights, size_t index) {
  return weights.empty() ? Tensor() : weights.get(index).value_or(Tensor());
}

}  // namespace

std::string argument_name(const Spec& spec, size_t index, size_t count, bool weight) {
  const size_t real = spec.role == "critic" ? spec.real_count : 0;
  std::string name;
  if (spec.role == "critic") {
    name = std::string(index < real ? "real" : "fake") + (weight ? "_weight" : "");
  } else {
    const bool elementwise =
        spec.role == "activation" || spec.role == "conjugate" || spec.role == "log_ratio";
    name = weight ? "weight" : elementwise ? "logits" : "fake";
  }
  const size_t on_side = index < real ? real : count - real;
  return on_side > 1 ? c10::str(name, "[", index < real ? index : index - real, "]") : name;
}

Call::Call(TensorList logits, const Weights& weights, TensorList upstream, const Spec& spec)
    : logits_(logits), upstream_(upstream), weights_(weights), spec_(spec) {
  try {
    const Loss loss = find_loss(spec.divergence);
    threshold_ = loss.threshold;
    if (spec.role == "critic") {
      recipes_[0] = critic_recipe(loss, spec.real_label, "real_label");
      recipes_[1] = critic_recipe(loss, spec.fake_label, "fake_label");
    } else {
      recipes_[0] = recipes_[1] = role_recipe(loss, spec.role, spec.critic);
    }
  } catch (const std::invalid_argument& error) {
    TORCH_CHECK_VALUE(false, error.what());
  }
  check_tensors();
}

void Call::check_tensors() {
  const size_t count = logits_.size();
  TORCH_CHECK_VALUE(count > 0, "no logits were given: pass at least one tensor as ",
                    spec_.role == "critic" ? "real or fake" : argument_name(spec_, 0, 1));
  TORCH_CHECK_VALUE(spec_.real_count >= 0 && size_t(spec_.real_count) <= count,
                    "real_count must be between 0 and the number of tensors");
  TORCH_CHECK_VALUE(
      (weights_.empty() || weights_.size() == count) &&
          (upstream_.empty() || upstream_.size() == count),
      "weights and upstream must be empty or have one entry for each tensor of logits");
  for (size_t i = 0; i < count; ++i) {
    const Tensor& logits = logits_[i];
    const auto check = [&](const Tensor& tensor, bool may_be_bool, auto name) {
      TORCH_CHECK_TYPE(tensor.layout() == at::kStrided && !tensor.is_nested(), name(),
                       " must be a dense tensor, not a sparse or nested one");
      const at::ScalarType type = tensor.scalar_type();
      TORCH_CHECK_TYPE(is_supported_float(type) || (may_be_bool && type == at::kBool), name(),
                       " must be ", may_be_bool ? "bool, " : "",
                       "float16, bfloat16, float32 or float64, got ", python_name(type));
      TORCH_CHECK_VALUE(tensor.device() == device(), name(), " is on ", tensor.device(), " but ",
                        argument_name(spec_, 0, count), " is on ", device(),
                        "; all tensors must be on one device");
      TORCH_CHECK_VALUE(tensor.is_same(logits) || tensor.dim() == 0 ||
                            at::is_expandable_to(tensor.sym_sizes(), logits.sym_sizes()),
                        name(), " of shape ", tensor.sym_sizes(), " does not broadcast to ",
                        argument_name(spec_, i, count), " of shape ", logits.sym_sizes());
    };
    check(logits, false, [&] { return argument_name(spec_, i, count); });
    has_double_ |= logits.scalar_type() == at::kDouble;
    if (const Tensor weight = weight_at(weights_, i); weight.defined()) {
      check(weight, true, [&] { return argument_name(spec_, i, count, true); });
    }
    if (!upstream_.empty()) check(upstream_[i], false, [] { return "upstream"; });
  }
}

std::span<const Segment> Call::describe(TensorList outputs) {
  segments_.resize(logits_.size());
  for (size_t i = 0; i < logits_.size(); ++i) {
    Segment& segment = segments_[i];
    Tensor operands[] = {logits_[i], weight_at(weights_, i),
                         upstream_.empty() ? Tensor() : upstream_[i]};
    const auto arrange_like = [&](const Tensor& pattern) {
      return arrange(segment, span_of(pattern.strides()), view_of(operands[0]),
                     view_of(operands[1]), view_of(operands[2]));
    };
    // The dispatcher resolves lazy negations and zeros in lists of tensors, but not of optionals.
    const bool lazy =
        operands[1].defined() && (operands[1].is_neg() || operands[1]._is_zerotensor());
    const bool writes = !outputs.empty() && outputs[i].defined();
    const Tensor& pattern = writes ? outputs[i] : logits_[i];
    if (lazy || !arrange_like(pattern)) {
      for (Tensor& operand : operands) {
        if (!operand.defined() || (operand.dim() == 0 && !lazy)) continue;
        operand = at::empty_like(pattern, operand.scalar_type()).copy_(operand);
        copies_.push_back(operand);
      }
      TORCH_INTERNAL_ASSERT(arrange_like(operands[0]));
    }
    segment.side = int64_t(i) >= spec_.real_count;
    segment.divisor = spec_.mean ? double(segment.size) : 1;
    if (writes) {
      segment.out = outputs[i].mutable_data_ptr();
      segment.out_dtype = dtype_of(outputs[i]);
    }
  }
  return {segments_.data(), segments_.size()};
}

Results Call::results(TensorList scalars) const {
  const double real = double(spec_.real_count);
  Results results{{}, dtype_of(scalars[0]), {real, double(logits_.size()) - real}};
  for (size_t c = 0; c < scalars.size(); ++c) results.data[c] = scalars[c].mutable_data_ptr();
  return results;
}

}  // namespace fgan
