// Schemas, and the backends that run no kernel of ours.
#include "torch/ops.h"

#include <ATen/ops/empty.h>

#include "torch/backend.h"

namespace fgan {
namespace {

template <class Signature>
c10::TypedOperatorHandle<Signature> find(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

struct Meta {
  explicit Meta(c10::Device) {}
  Tensor scalar(at::ScalarType dtype) const {
    return at::empty({}, at::device(at::kMeta).dtype(dtype));
  }
  Tensor like(const Tensor& logits, at::ScalarType dtype) const {
    return at::empty_like(logits, dtype);
  }
  void map(Call&, int, TensorList) const {}
  void sum(Call&, TensorList) const {}
};

// Sparse tensors arrive here too, and are refused by the checks.
struct OtherDevice {
  static Tensor total(TensorList logits, const Weights& weights, FGAN_SPEC_PARAMETERS) {
    const Call checked(logits, weights, {}, {FGAN_SPEC_ARGUMENTS()});
    return plain_total_op().call(logits, weights, FGAN_SPEC_ARGUMENTS());
  }

  static Tensors terms(TensorList logits, const Weights& weights, TensorList upstream,
                       int64_t order, bool narrow, FGAN_SPEC_PARAMETERS) {
    const Call checked(logits, weights, upstream, {FGAN_SPEC_ARGUMENTS()});
    return plain_terms_op().call(logits, weights, upstream, order, narrow, FGAN_SPEC_ARGUMENTS());
  }

  static Tensors stats(TensorList logits, std::string_view divergence, int64_t real_count) {
    const Call checked(logits, no_weights(), {}, stats_spec(divergence, real_count));
    return plain_stats_op().call(logits, divergence, real_count);
  }
};

}  // namespace

#define FGAN_HANDLE(name, Signature)                                \
  const c10::TypedOperatorHandle<Signature>& name##_op() {          \
    static const auto handle = find<Signature>("fgan_ops::" #name); \
    return handle;                                                  \
  }

FGAN_HANDLE(total, TotalOp)
FGAN_HANDLE(terms, TermsOp)
FGAN_HANDLE(stats, StatsOp)
FGAN_HANDLE(plain_total, TotalOp)
FGAN_HANDLE(plain_terms, TermsOp)
FGAN_HANDLE(plain_stats, StatsOp)

TORCH_LIBRARY(fgan_ops, library) {
  const std::string spec =
      "str divergence, str role, int real_count, bool mean=True, float real_label=1., "
      "float fake_label=0., str critic=''";
  const std::string signatures[] = {
      "total(Tensor[] logits, Tensor?[] weights, " + spec + ") -> Tensor",
      "terms(Tensor[] logits, Tensor?[] weights, Tensor[] upstream, int order, bool narrow, " +
          spec + ") -> Tensor[]",
      "stats(Tensor[] logits, str divergence, int real_count) -> Tensor[]"};
  for (const std::string& signature : signatures) {
    library.def(signature.c_str(), {at::Tag::pt2_compliant_tag});
    library.def(("plain_" + signature).c_str());
  }
}

TORCH_LIBRARY_IMPL(fgan_ops, Meta, library) {
  Backend<Meta>::register_in(library);
}

TORCH_LIBRARY_IMPL(fgan_ops, CompositeExplicitAutograd, library) {
  library.impl("total", TORCH_FN(OtherDevice::total));
  library.impl("terms", TORCH_FN(OtherDevice::terms));
  library.impl("stats", TORCH_FN(OtherDevice::stats));
}

}  // namespace fgan
