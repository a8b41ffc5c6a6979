// The ops in terms of a device, which allocates (scalar, like) and computes (map, sum).
#pragma once

#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include "torch/call.h"

namespace fgan {

inline Spec stats_spec(std::string_view divergence, int64_t real_count) {
  return {divergence, "critic", real_count, true, 1, 0, ""};
}

inline const Weights& no_weights() {
  static const Weights none;
  return none;
}

template <class Device>
struct Backend {
  static Tensor total(TensorList logits, const Weights& weights, FGAN_SPEC_PARAMETERS) {
    Call call(logits, weights, {}, {FGAN_SPEC_ARGUMENTS()});
    const Device device(call.device());
    Tensor result = device.scalar(call.result_dtype());
    device.sum(call, result);
    return result;
  }

  static Tensors terms(TensorList logits, const Weights& weights, TensorList upstream,
                       int64_t order, bool narrow, FGAN_SPEC_PARAMETERS) {
    Call call(logits, weights, upstream, {FGAN_SPEC_ARGUMENTS()});
    TORCH_CHECK_VALUE(order >= 0, "order must not be negative");
    const Device device(call.device());
    Tensors outputs;
    outputs.reserve(logits.size());
    for (size_t i = 0; i < logits.size(); ++i) {
      outputs.push_back(device.like(logits[i], call.out_dtype(i, narrow)));
    }
    if (order <= kMaxOrder || call.device().is_meta()) {
      device.map(call, int(order), outputs);
    } else {
      const Tensors plain =
          plain_terms_op().call(logits, weights, upstream, order, narrow, FGAN_SPEC_ARGUMENTS());
      for (size_t i = 0; i < logits.size(); ++i) outputs[i].copy_(plain[i]);
    }
    return outputs;
  }

  static Tensors stats(TensorList logits, std::string_view divergence, int64_t real_count) {
    Call call(logits, no_weights(), {}, stats_spec(divergence, real_count));
    const Device device(call.device());
    Tensors fields(kStatsChannels);
    for (Tensor& field : fields) field = device.scalar(call.result_dtype());
    device.sum(call, fields);
    return fields;
  }

  static void register_in(torch::Library& library) {
    library.impl("total", TORCH_FN(total));
    library.impl("terms", TORCH_FN(terms));
    library.impl("stats", TORCH_FN(stats));
  }
};

}  // namespace fgan
