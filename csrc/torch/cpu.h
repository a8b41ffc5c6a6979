// The CPU as a device for Backend.
#pragma once

#include "torch/call.h"

namespace fgan {

struct Cpu {
  explicit Cpu(c10::Device) {}

  Tensor scalar(at::ScalarType dtype) const;
  Tensor like(const Tensor& logits, at::ScalarType dtype) const;

  void map(Call& call, int order, TensorList outputs) const;
  // In the same pass, fills any `slopes` with weight term'(logits).
  void sum(Call& call, TensorList scalars, TensorList slopes = {}) const;

  static const char* instruction_set();
};

}  // namespace fgan
