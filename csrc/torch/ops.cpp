// Schemas, and the backends that run no kernel of ours.
#include "torch/ops.h"

#include <ATen/ops/empty.h>

#include "torch/backend.h"

namespace fgan {
namespace {

struct Meta {
  explicit Meta(c10::Device) {}
  Tensor scalar(at::ScalarType dtype) const {
    return at::empty({}, at::device(at::kMeta).dtype(dtype));
  }
  Tensor like(const Tensor& logits, at::ScalarType dtype) const {
    return at::empty_like(logits, dtype);
  }
  void map(Call&, int, TensorList) const {}
  void sum(Call&, TensorList, TensorList = {}) const {}
};

// Sparse tensors arrive here too, and are refused by the checks.
template <auto PlainOp>
auto on_other_device(c10::DispatchKeySet, const Arguments& arguments) {
  const Call checked(arguments);
  return PlainOp()(arguments);
}

}  // namespace

#define FGAN_HANDLE(name, Type)        \
  const Type& name##_op() {            \
    static const Type op(#name "_of"); \
    return op;                         \
  }

FGAN_HANDLE(total, TotalOp)
FGAN_HANDLE(terms, TermsOp)
FGAN_HANDLE(stats, ListOp)
FGAN_HANDLE(slopes, ListOp)
FGAN_HANDLE(pairs, PairsOp)
FGAN_HANDLE(plain_total, TotalOp)
FGAN_HANDLE(plain_terms, TermsOp)
FGAN_HANDLE(plain_stats, ListOp)

const PairwiseOp& pairwise_op() {
  static const PairwiseOp op("pairwise_loss");
  return op;
}

TORCH_LIBRARY(fgan_ops, library) {
  const auto define = [&](const std::string& name, const std::string& rest) {
    const std::string signature = c10::str("(", Choice::kSchema, ", ", rest);
    library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
    library.def((name + ".live" + signature).c_str(),
                {at::Tag::pt2_compliant_tag, at::Tag::cudagraph_unsafe});
  };
  const std::string shared = Arguments::kSchema;
  for (const std::string prefix : {"", "plain_"}) {
    define(prefix + "total_of", shared + ") -> Tensor");
    define(prefix + "terms_of",
           shared + ", Tensor[] upstream, int order, int label_order, bool narrow) -> Tensor[]");
    define(prefix + "stats_of", shared + ") -> Tensor[]");
  }
  define("slopes_of", shared + ") -> Tensor[]");
  const std::string pairs =
      "Tensor x, Tensor y, Tensor? scale, Tensor? bias, Tensor? positives, bool mean, "
      "ScalarType products";
  define("pairs_of", pairs + ", int wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  define("pairwise_loss", pairs + ") -> Tensor");
}

TORCH_LIBRARY_IMPL(fgan_ops, Meta, library) {
  Backend<Meta>::register_in(library);
  ListOp::implement<Backend<Meta>::slopes>(library, "slopes_of");
}

TORCH_LIBRARY_IMPL(fgan_ops, CompositeExplicitAutograd, library) {
  TotalOp::implement<on_other_device<plain_total_op>>(library, "total_of");
  TermsOp::implement<on_other_device<plain_terms_op>>(library, "terms_of");
  ListOp::implement<on_other_device<plain_stats_op>>(library, "stats_of");
}

}  // namespace fgan
