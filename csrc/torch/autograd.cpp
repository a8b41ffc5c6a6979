// Reverse and forward derivatives. The derivative of either op is `terms` at the next order, so
// one node serves every order.
//
// The node is written as torch's generated ones are, because torch::autograd::Function has no
// forward mode and raises under torch.func.
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>
#include <torch/library.h>

#include <mutex>

#include "torch/arguments.h"
#include "torch/backend.h"
#include "torch/early_gradients.h"

namespace fgan {
namespace {

namespace ag = torch::autograd;
namespace compiled = torch::dynamo::autograd;

class FganLossBackward : public ag::TraceableFunction {
 public:
  FganLossBackward(const Arguments& arguments, EarlyGradients early)
      : early_(std::move(early)),
        spec_{std::string(arguments.spec.divergence),
              std::string(arguments.spec.role),
              arguments.spec.real_count,
              arguments.spec.mean,
              arguments.spec.real_label,
              arguments.spec.fake_label,
              std::string(arguments.spec.critic)},
        order_(arguments.order),
        count_(int64_t(arguments.logits.size())),
        weight_count_(int64_t(arguments.weights.size())) {
    set_next_edges(ag::collect_next_edges(arguments.logits, arguments.upstream));
    saved_.reserve(count_ + weight_count_ + arguments.upstream.size());
    for (int64_t i = 0; i < count_; ++i) {
      saved_.emplace_back(arguments.needs_gradient(i) ? arguments.logits[i] : Tensor(), false);
    }
    for (int64_t i = 0; i < weight_count_; ++i) {
      saved_.emplace_back(arguments.needs_gradient(i) ? arguments.weights.get(i) : std::nullopt,
                          false);
    }
    for (const Tensor& upstream : arguments.upstream) saved_.emplace_back(upstream, false);
  }

  std::string name() const override { return "FganLossBackward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (ag::SavedVariable& saved : saved_) saved.reset_data();
    early_ = {};
  }

  Tensors apply(Tensors&& incoming) override {
    const std::lock_guard lock(mutex_);
    const auto wanted = [this](size_t i) { return task_should_compute_output(i); };
    return restored(unpack(), count_, weight_count_, order_, {FGAN_SPEC_ARGUMENTS(spec_.)},
                    [&](const Arguments& arguments) {
                      Tensors ready = early_.take(arguments, incoming[0], wanted);
                      if (ready.empty()) ready = arguments.gradients(incoming, wanted);
                      return ready;
                    });
  }

  // Compiled autograd: the cache key, and the same backward as a function of plain values.
  void compiled_args(compiled::CompiledNodeArgs& key) const override {
    key.collect(saved_, false);
    std::apply([&](const auto&... x) { (key.collect(x), ...); }, constants());
  }

  Tensors apply_with_saved(const Tensors& incoming, compiled::SwapSavedVariables& swap) override {
    swap.before(saved_);
    std::vector<bool> wanted;
    for (size_t i = 0; i < num_outputs(); ++i) wanted.push_back(task_should_compute_output(i));
    compiled::PackedArgs packed;
    std::vector<at::TypePtr> schema;
    const auto pack = [&]<class T>(const T& x) {
      packed.pack(x);
      schema.push_back(compiled::IValuePacker<T>::packed_type());
    };
    std::vector<std::optional<Tensor>> tensors;
    for (Tensor& tensor : unpack()) {
      tensors.push_back(tensor.defined() ? std::optional(std::move(tensor)) : std::nullopt);
    }
    pack(tensors);
    pack(wanted);
    std::apply([&](const auto&... x) { (pack(x), ...); }, constants());

    const auto& python = compiled::getPyCompilerInterface();
    const std::string bound =
        python->bind_function(swap.get_py_compiler(), name(), apply_packed, schema,
                              /*is_custom_function=*/true, /*is_traceable=*/true);
    using Metadata = std::vector<std::optional<ag::InputMetadata>>;
    Tensors results = python->call_function(
        swap.get_py_compiler(), "apply_functional", bound, incoming, packed.vec(),
        compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges())));
    swap.after(saved_);
    return results;
  }

 private:
  using Constants = std::tuple<int64_t, int64_t, int64_t, std::string, std::string, int64_t, bool,
                               double, double, std::string>;

  Constants constants() const {
    return {count_, weight_count_, order_, FGAN_SPEC_ARGUMENTS(spec_.)};
  }

  static Tensors apply_packed(const Tensors& incoming, const std::vector<c10::IValue>& values) {
    compiled::PackedArgs packed(values);
    Tensors tensors;
    for (const auto& tensor : packed.unpack<std::vector<std::optional<Tensor>>>()) {
      tensors.push_back(tensor.value_or(Tensor()));
    }
    const auto wanted = packed.unpack<std::vector<bool>>();
    Constants constants;
    std::apply([&]<class... T>(T&... x) { ((x = packed.unpack<T>()), ...); }, constants);
    Tensors results = std::apply(
        [&](int64_t count, int64_t weight_count, int64_t order, FGAN_SPEC_PARAMETERS) {
          return restored(tensors, count, weight_count, order, {FGAN_SPEC_ARGUMENTS()},
                          [&](const Arguments& arguments) {
                            return arguments.gradients(incoming,
                                                       [&](size_t i) { return bool(wanted[i]); });
                          });
        },
        constants);
    // The compiled graph may add these to other gradients, so none may be missing.
    const size_t count = std::get<0>(constants), weight_count = std::get<1>(constants);
    for (size_t i = 0; i < results.size(); ++i) {
      if (wanted[i] && !results[i].defined())
        results[i] = at::zeros_like(tensors[i < count ? i : i + weight_count]);
    }
    return results;
  }

  // use(the arguments of the forward call)
  template <class Use>
  static Tensors restored(TensorList saved, int64_t count, int64_t weight_count, int64_t order,
                          const Spec& spec, Use use) {
    Weights weights = weight_count ? Weights() : no_weights();
    for (const Tensor& weight : saved.slice(count, weight_count)) {
      weights.push_back(weight.defined() ? std::optional(weight) : std::nullopt);
    }
    return use({saved.slice(0, count), weights, saved.slice(count + weight_count), order, spec});
  }

  Tensors unpack() const {
    Tensors tensors;
    tensors.reserve(saved_.size());
    for (const ag::SavedVariable& saved : saved_) tensors.push_back(saved.unpack());
    return tensors;
  }

  std::vector<ag::SavedVariable> saved_;  // the logits, the weights, the upstream tensors
  EarlyGradients early_;
  SpecOf<std::string> spec_;
  int64_t order_, count_, weight_count_;
};

// Nodes are owned by shared_ptr in torch 2.11, and by intrusive_ptr in later versions.
template <class Owner = decltype(ag::Edge::function), class Node = FganLossBackward>
Owner make_node(const Arguments& arguments, EarlyGradients early) {
  if constexpr (std::is_same_v<Owner, std::shared_ptr<ag::Node>>) {
    return Owner(new Node(arguments, std::move(early)), [](auto* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<Node>(arguments, std::move(early));
  }
}

void check_differentiable(const Arguments& arguments) {
  const auto name = [&](size_t i, bool weight) {
    return argument_name(arguments.spec, i, arguments.logits.size(), weight);
  };
  for (size_t i = 0; i < arguments.logits.size(); ++i) {
    TORCH_CHECK_TYPE(!arguments.logits[i].is_nested(), name(i, false),
                     " must be a dense tensor or a list of them, not a nested tensor");
  }
  for (size_t i = 0; i < arguments.weights.size(); ++i) {
    const std::optional<Tensor> weight = arguments.weights.get(i);
    TORCH_CHECK_TYPE(!weight || !weight->is_nested(), name(i, true),
                     " must not be a nested tensor");
    TORCH_CHECK_VALUE(!weight || !(weight->requires_grad() || ag::isFwGradDefined(weight)),
                      name(i, true),
                      " requires grad, but weights are constants; pass a detached tensor, or use "
                      "reduction=\"none\" and multiply");
  }
}

void record(const Arguments& arguments, TensorList outputs, EarlyGradients early = {}) {
  if (!ag::compute_requires_grad(arguments.logits, arguments.upstream)) return;
  const auto node = make_node(arguments, std::move(early));
  for (size_t i = 0; i < outputs.size(); ++i) {
    ag::set_history(outputs.size() == 1 || arguments.needs_gradient(i) ? outputs[i] : Tensor(),
                    node);
  }
}

bool has_tangent(TensorList tensors) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](const Tensor& x) { return x._fw_grad(0).defined(); });
}

// The tangent of each result of `terms`, undefined where it is zero.
Tensors tangents(const Arguments& dual) {
  const auto split = [](TensorList tensors) {
    std::pair<Tensors, Tensors> parts;
    for (const Tensor& x : tensors) {
      parts.second.push_back(x._fw_grad(0));
      parts.first.push_back(parts.second.back().defined() ? x._fw_primal(0) : x);
    }
    return parts;
  };
  const auto [logits, logit_tangents] = split(dual.logits);
  const auto [upstream, upstream_tangents] = split(dual.upstream);
  const Arguments primal{logits, dual.weights, upstream, dual.order, dual.spec};
  Tensors results = primal.along_logits(logit_tangents, false);
  if (upstream.empty()) return results;
  const Tensors more = primal.scaled(upstream_tangents, 0, false);
  for (size_t i = 0; i < results.size(); ++i) {
    if (more[i].defined()) results[i] = results[i].defined() ? results[i] + more[i] : more[i];
  }
  return results;
}

void set_tangent(const Tensor& output, const Tensor& tangent) {
  if (tangent.defined()) output._set_fw_grad(tangent.to(output.scalar_type()), 0, false);
}

template <class Op, class... Inputs>
auto below_autograd(const Op& op, c10::DispatchKeySet keys, const Inputs&... inputs) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op.redispatch(keys & c10::after_ADInplaceOrView_keyset, inputs...);
}

Tensor total(c10::DispatchKeySet keys, TensorList logits, const Weights& weights,
             FGAN_SPEC_PARAMETERS) {
  const Arguments arguments{logits, weights, {}, 0, {FGAN_SPEC_ARGUMENTS()}};
  check_differentiable(arguments);
  EarlyGradients early(arguments);
  Tensor output = early.has_guess()
                      ? early.total(arguments)
                      : below_autograd(total_op(), keys, logits, weights, FGAN_SPEC_ARGUMENTS());
  record(arguments, output, std::move(early));
  if (has_tangent(logits)) {
    Tensor sum;
    for (const Tensor& tangent : tangents(arguments)) {
      if (tangent.defined()) sum = sum.defined() ? sum + tangent.sum() : tangent.sum();
    }
    set_tangent(output, sum);
  }
  return output;
}

Tensors terms(c10::DispatchKeySet keys, TensorList logits, const Weights& weights,
              TensorList upstream, int64_t order, bool narrow, FGAN_SPEC_PARAMETERS) {
  const Arguments arguments{logits, weights, upstream, order, {FGAN_SPEC_ARGUMENTS()}};
  check_differentiable(arguments);
  Tensors outputs = below_autograd(terms_op(), keys, logits, weights, upstream, order, narrow,
                                   FGAN_SPEC_ARGUMENTS());
  record(arguments, outputs);
  if (has_tangent(logits) || has_tangent(upstream)) {
    const Tensors results = tangents(arguments);
    for (size_t i = 0; i < outputs.size(); ++i) set_tangent(outputs[i], results[i]);
  }
  return outputs;
}

Tensors stats(c10::DispatchKeySet keys, TensorList logits, std::string_view divergence,
              int64_t real_count) {
  check_differentiable({logits, no_weights(), {}, 0, stats_spec(divergence, real_count)});
  return below_autograd(stats_op(), keys, logits, divergence, real_count);
}

}  // namespace

TORCH_LIBRARY_IMPL(fgan_ops, Autograd, library) {
  library.impl("total", TORCH_FN(total));
  library.impl("terms", TORCH_FN(terms));
  library.impl("stats", TORCH_FN(stats));
}

}  // namespace fgan
