#include "torch/call.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_like.h>

#include <stdexcept>

#include "torch/tables.h"

namespace fgan {
namespace {

std::span<const int64_t> span_of(at::IntArrayRef values) {
  return {values.data(), values.size()};
}

View view_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.const_data_ptr(), dtype_of(tensor.scalar_type()), span_of(tensor.sizes()),
          span_of(tensor.strides()), true};
}

bool is_short_integer(at::ScalarType type) {
  return type == at::kChar || type == at::kShort;
}

bool is_integer(at::ScalarType type) {
  return type == at::kByte || type == at::kInt || type == at::kLong || is_short_integer(type);
}

Loss loss_named(std::string_view name, double parameter, c10::Device device) {
  if (!name.starts_with("f:")) return find_loss(name, parameter);
  // Elsewhere no kernel of ours will run.
  if (!device.is_cpu() && !device.is_cuda()) return formula_loss(nullptr, nullptr);
  const auto& [a, b] = tables_of(name.substr(2), device);
  return formula_loss(&a, &b);
}

}  // namespace

Dtype dtype_of(at::ScalarType type) {
  switch (type) {
    case at::kDouble: return Dtype::kFloat64;
    case at::kFloat: return Dtype::kFloat32;
    case at::kBFloat16: return Dtype::kBfloat16;
    case at::kHalf: return Dtype::kFloat16;
    case at::kInt: return Dtype::kInt32;
    case at::kLong: return Dtype::kInt64;
    default: return Dtype::kByte;
  }
}

std::string argument_name(const Arguments& arguments, int kind, size_t index) {
  if (kind == kUpstream) return "upstream";
  const std::string_view role = arguments.term.role();
  const size_t real = role == "critic" ? arguments.real_count : 0;
  const char* const companion = kind == kWeight ? "weight" : "label";
  std::string name;
  if (role == "critic") {
    name = index < real ? "real" : "fake";
    if (kind != kLogits) name.append("_").append(companion);
  } else {
    name = kind != kLogits                                 ? companion
           : role == "minimax" || role == "non_saturating" ? "fake"
                                                           : "logits";
  }
  const size_t on_side = index < real ? real : arguments.logits.size() - real;
  return on_side > 1 ? c10::str(name, "[", index < real ? index : index - real, "]") : name;
}

Recipes::Recipes(const Choice& term, c10::Device device, std::array<bool, 2> labelled,
                 int64_t label_order) {
  const size_t first = term.names.find(';'), second = term.names.rfind(';');
  TORCH_CHECK_VALUE(first < second && term.numbers.size() == kNumbers, "malformed term");
  const double* numbers = term.numbers.data();
  if (term.live && !device.is_meta()) {
    TORCH_CHECK_VALUE(
        term.live->is_cpu() && term.live->is_contiguous() && term.live->numel() == kNumbers,
        "malformed live numbers");
    numbers = term.live->const_data_ptr<double>();
  }
  try {
    const Loss loss =
        loss_named(term.names.substr(first + 1, second - first - 1), numbers[kParameter], device);
    std::optional<Loss> critic;
    if (const std::string_view name = term.names.substr(second + 1); !name.empty()) {
      critic = loss_named(name, numbers[kCriticParameter], device);
    }
    threshold_ = critic ? critic->threshold : loss.threshold;
    for (int side = 0; side < 2; ++side) {
      const Label label{numbers[kRealLabel + side], labelled[side], label_order,
                        side == 0 ? "real_label" : "fake_label"};
      sides_[side] = recipe_for(term.role(), loss, critic ? &*critic : nullptr, label);
    }
  } catch (const std::invalid_argument& error) {
    TORCH_CHECK_VALUE(false, error.what());
  }
}

Call::Call(const Arguments& arguments)
    : arguments_(arguments),
      labelled_(check_tensors()),
      recipes_(arguments.term, device(), labelled_, arguments.label_order) {}

std::array<bool, 2> Call::check_tensors() {
  const Arguments& given = arguments_;
  const size_t count = given.logits.size(), real = given.real_count;
  const auto name = [&](int kind, size_t i) { return argument_name(given, kind, i); };
  TORCH_CHECK_VALUE(count > 0, "no logits were given: pass at least one tensor as ",
                    given.term.role() == "critic" ? "real or fake" : name(kLogits, 0));
  TORCH_CHECK_VALUE(real <= count, "real_count must be between 0 and the number of tensors");
  TORCH_CHECK_VALUE(given.order >= 0 && given.label_order >= 0, "order must not be negative");
  std::array<bool, 2> labelled{};
  for (int kind = 0; kind < kKinds; ++kind) {
    if (given.count_of(kind) == 0) continue;
    TORCH_CHECK_VALUE(given.count_of(kind) == count,
                      "weights, labels and upstream must be empty or have one entry for each "
                      "tensor of logits");
    for (size_t i = 0; i < count; ++i) {
      const Tensor &logits = given.logits[i], tensor = given.operand(kind, i);
      if (kind == kLabel) {
        if (i == 0 || i == real) labelled[i >= real] = tensor.defined();
        TORCH_CHECK_VALUE(labelled[i >= real] == tensor.defined(), name(kind, i),
                          " must be a tensor if any label of its side is");
      }
      if (!tensor.defined() && (kind == kWeight || kind == kLabel)) continue;
      TORCH_CHECK_TYPE(tensor.layout() == at::kStrided && !tensor.is_nested(), name(kind, i),
                       " must be a dense tensor, not a sparse or nested one");
      const at::ScalarType type = tensor.scalar_type();
      const bool may_be_bool = kind == kWeight || kind == kLabel;
      TORCH_CHECK_TYPE(is_supported_float(type) || (may_be_bool && type == at::kBool) ||
                           (kind == kWeight && is_integer(type)),
                       name(kind, i), " must be ", may_be_bool ? "bool, " : "",
                       kind == kWeight ? "an integer type, " : "",
                       "float16, bfloat16, float32 or float64, got ", python_name(type));
      TORCH_CHECK_VALUE(tensor.device() == device(), name(kind, i), " is on ", tensor.device(),
                        " but ", name(kLogits, 0), " is on ", device(),
                        "; all tensors must be on one device");
      TORCH_CHECK_VALUE(kind == kLogits || tensor.dim() == 0 ||
                            at::is_expandable_to(tensor.sym_sizes(), logits.sym_sizes()),
                        name(kind, i), " of shape ", tensor.sym_sizes(), " does not broadcast to ",
                        name(kLogits, i), " of shape ", logits.sym_sizes());
      has_double_ |= kind == kLogits && type == at::kDouble;
      has_double_label_ |= kind == kLabel && type == at::kDouble;
    }
  }
  return labelled;
}

std::span<const Segment> Call::describe(TensorList outputs) {
  segments_.resize(arguments_.logits.size());
  for (size_t i = 0; i < segments_.size(); ++i) {
    Segment& segment = segments_[i];
    Tensor operands[kKinds];
    for (int kind = 0; kind < kKinds; ++kind) {
      Tensor& operand = operands[kind] = arguments_.operand(kind, i);
      if (!operand.defined()) continue;
      // The dispatcher resolves lazy negations and zeros in lists of tensors, but not of optionals.
      const bool widens = is_short_integer(operand.scalar_type());
      if (widens || operand.is_neg() || operand._is_zerotensor()) {
        operand = at::empty_like(operand, widens ? at::kInt : operand.scalar_type()).copy_(operand);
        copies_.push_back(operand);
      }
    }
    const auto arrange_like = [&](const Tensor& pattern) {
      return arrange(segment, span_of(pattern.strides()), view_of(operands[kLogits]),
                     view_of(operands[kWeight]), view_of(operands[kLabel]),
                     view_of(operands[kUpstream]));
    };
    const Tensor& pattern = outputs.empty() ? arguments_.logits[i] : outputs[i];
    if (!arrange_like(pattern)) {
      for (Tensor& operand : operands) {
        if (!operand.defined() || operand.dim() == 0) continue;
        operand = at::empty_like(pattern, operand.scalar_type()).copy_(operand);
        copies_.push_back(operand);
      }
      TORCH_INTERNAL_ASSERT(arrange_like(operands[kLogits]));
    }
    segment.side = int64_t(i) >= arguments_.real_count;
    segment.divisor = arguments_.mean ? double(segment.size) : 1;
    if (!outputs.empty()) {
      segment.out = outputs[i].mutable_data_ptr();
      segment.out_dtype = dtype_of(outputs[i].scalar_type());
    }
  }
  return {segments_.data(), segments_.size()};
}

Results Call::results(TensorList scalars) const {
  const double real = double(arguments_.real_count), all = double(arguments_.logits.size());
  Results results{{}, dtype_of(scalars[0].scalar_type()), {real, all - real}};
  for (size_t c = 0; c < scalars.size(); ++c) results.data[c] = scalars[c].mutable_data_ptr();
  return results;
}

}  // namespace fgan
