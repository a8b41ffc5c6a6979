// An autograd node, written as torch's generated ones are, because torch::autograd::Function has no
// forward mode and raises under torch.func.
#pragma once

#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <mutex>

#include "torch/ops.h"

namespace fgan {

namespace ag = torch::autograd;

// A Rule has a kName, a tuple of Constants, and backward(incoming, saved, wanted, constants...).
// The first saved tensors are shaped like the inputs, one for each edge.
template <class Rule>
class Node : public ag::TraceableFunction {
  using Constants = typename Rule::Constants;

 public:
  explicit Node(Constants constants) : constants_(std::move(constants)) {}

  // Nodes are owned by shared_ptr in torch 2.11, and by intrusive_ptr in later versions.
  template <class Owner = decltype(ag::Edge::function)>
  static auto make(Constants constants) {
    if constexpr (std::is_same_v<Owner, std::shared_ptr<ag::Node>>) {
      return std::shared_ptr<Node>(new Node(std::move(constants)),
                                   [](auto* node) { deleteNode(node); });
    } else {
      return c10::make_intrusive<Node>(std::move(constants));
    }
  }

  std::string name() const override { return Rule::kName; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (ag::SavedVariable& each : saved) each.reset_data();
  }

  Tensors apply(Tensors&& incoming) override {
    const std::lock_guard lock(mutex_);
    return run(
        incoming, unpack(), [this](size_t i) { return task_should_compute_output(i); }, constants_);
  }

  // Compiled autograd: the cache key, and the same backward as a function of plain values.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& key) const override {
    key.collect(saved, Rule::kSavesOutputs);
    std::apply([&](const auto&... x) { (key.collect(x), ...); }, constants_);
  }

  Tensors apply_with_saved(const Tensors& incoming,
                           torch::dynamo::autograd::SwapSavedVariables& swap) override {
    namespace compiled = torch::dynamo::autograd;
    swap.before(saved);
    std::vector<bool> wanted;
    for (size_t i = 0; i < num_outputs(); ++i) wanted.push_back(task_should_compute_output(i));
    compiled::PackedArgs packed;
    std::vector<at::TypePtr> schema;
    const auto pack = [&]<class T>(const T& x) {
      packed.pack(x);
      schema.push_back(compiled::IValuePacker<T>::packed_type());
    };
    std::vector<Optional> tensors;
    for (Tensor& x : unpack())
      tensors.push_back(x.defined() ? Optional(std::move(x)) : std::nullopt);
    pack(tensors);
    pack(wanted);
    std::apply([&](const auto&... x) { (pack(x), ...); }, constants_);

    const auto& python = compiled::getPyCompilerInterface();
    const std::string bound =
        python->bind_function(swap.get_py_compiler(), name(), apply_packed, schema,
                              /*is_custom_function=*/true, /*is_traceable=*/true);
    using Metadata = std::vector<std::optional<ag::InputMetadata>>;
    Tensors results = python->call_function(
        swap.get_py_compiler(), "apply_functional", bound, incoming, packed.vec(),
        compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges())));
    swap.after(saved);
    return results;
  }

  std::vector<ag::SavedVariable> saved;

 private:
  template <class Wanted>
  static Tensors run(const Tensors& incoming, const Tensors& tensors, Wanted wanted,
                     const Constants& constants) {
    return std::apply(
        [&](const auto&... x) { return Rule::backward(incoming, tensors, wanted, x...); },
        constants);
  }

  static Tensors apply_packed(const Tensors& incoming, const std::vector<c10::IValue>& values) {
    torch::dynamo::autograd::PackedArgs packed(values);
    Tensors tensors;
    for (const Optional& x : packed.unpack<std::vector<Optional>>())
      tensors.push_back(x.value_or(Tensor()));
    const auto wanted = packed.unpack<std::vector<bool>>();
    Constants constants;
    std::apply([&]<class... T>(T&... x) { ((x = packed.unpack<T>()), ...); }, constants);
    Tensors results = run(incoming, tensors, [&](size_t i) { return bool(wanted[i]); }, constants);
    // The compiled graph may add these to other gradients, so none may be missing.
    for (size_t i = 0; i < results.size(); ++i) {
      if (wanted[i] && !results[i].defined()) results[i] = at::zeros_like(tensors[i]);
    }
    return results;
  }

  Tensors unpack() {
    Tensors tensors;
    tensors.reserve(saved.size());
    for (const ag::SavedVariable& each : saved) {
      tensors.push_back(Rule::kSavesOutputs ? each.unpack(getptr()) : each.unpack());
    }
    return tensors;
  }

  Constants constants_;
};

inline ag::Edge edge_to(const Tensor& x) {
  return x.defined() ? ag::impl::gradient_edge(x) : ag::Edge();
}

}  // namespace fgan
