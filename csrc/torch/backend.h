// The ops in terms of a device, which allocates (scalar, like) and computes (map, sum).
#pragma once

#include <ATen/ops/empty_like.h>

#include "torch/call.h"

namespace fgan {

template <class Device>
struct Backend {
  static Tensor total(c10::DispatchKeySet, const Arguments& arguments) {
    Call call(arguments);
    const Device device(call.device());
    Tensor result = device.scalar(call.result_dtype());
    device.sum(call, result);
    return result;
  }

  static Tensors terms(c10::DispatchKeySet, const Arguments& arguments) {
    Call call(arguments);
    const Device device(call.device());
    Tensors outputs = like_logits(device, arguments);
    if (arguments.order <= kMaxOrder || call.device().is_meta()) {
      device.map(call, int(arguments.order), outputs);
    } else {
      const Tensors plain = plain_terms_op()(arguments);
      for (size_t i = 0; i < outputs.size(); ++i) outputs[i].copy_(plain[i]);
    }
    return outputs;
  }

  static Tensors stats(c10::DispatchKeySet, const Arguments& arguments) {
    Call call(arguments);
    TORCH_CHECK_VALUE(arguments.weights->empty() && arguments.labels->empty(),
                      "statistics take no weights or labels");
    const Device device(call.device());
    Tensors fields(kStatsChannels);
    for (Tensor& field : fields) field = device.scalar(call.result_dtype());
    device.sum(call, fields);
    return fields;
  }

  // For the CPU alone.
  static Tensors slopes(c10::DispatchKeySet, const Arguments& arguments) {
    Call call(arguments);
    const Device device(call.device());
    Tensors results = like_logits(device, arguments);
    const Tensor total = device.scalar(call.result_dtype());
    device.sum(call, total, results);
    results.insert(results.begin(), total);
    return results;
  }

  static void register_in(torch::Library& library) {
    TotalOp::implement<total>(library, "total_of");
    TermsOp::implement<terms>(library, "terms_of");
    ListOp::implement<stats>(library, "stats_of");
  }

 private:
  static Tensors like_logits(const Device& device, const Arguments& arguments) {
    Tensors outputs;
    outputs.reserve(arguments.logits.size() + 1);
    for (const Tensor& v : arguments.logits) {
      outputs.push_back(device.like(v, arguments.narrow ? v.scalar_type() : term_dtype(v)));
    }
    return outputs;
  }
};

}  // namespace fgan
