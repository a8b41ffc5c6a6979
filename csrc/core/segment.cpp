#include "core/segment.h"

namespace fgan {
namespace {

int64_t broadcast_stride(const View& view, size_t rank, size_t dim) {
  const size_t missing = rank - view.sizes.size();
  return dim < missing || view.sizes[dim - missing] == 1 ? 0 : view.strides[dim - missing];
}

Access classify(const Segment& segment, const Operand& operand) {
  bool dense = true, constant = true;
  int64_t expected = 1;
  for (int dim = 0; dim < segment.rank; ++dim) {
    dense &= operand.strides[dim] == expected;
    constant &= operand.strides[dim] == 0;
    expected *= segment.sizes[dim];
  }
  return constant ? Access::kConstant : dense ? Access::kDense : Access::kStrided;
}

}  // namespace

bool arrange(Segment& segment, std::span<const int64_t> order, const View& logits,
             const View& weight, const View& label, const View& upstream) {
  const View* views[] = {&logits, &weight, &label, &upstream};
  Operand* operands[] = {&segment.logits, &segment.weight, &segment.label, &segment.upstream};
  constexpr int kOperands = 4;
  const size_t rank = logits.sizes.size();
  segment.size = 1;
  for (const int64_t size : logits.sizes) segment.size *= size;

  // Fewer than 64 dimensions can be longer than 1. Unsigned, stride - 1 puts expanded ones last.
  size_t dims[64];
  int count = 0;
  for (size_t dim = segment.size > 0 ? rank : 0; dim-- > 0;) {
    if (logits.sizes[dim] == 1) continue;
    int at = count++;
    for (; at > 0 && uint64_t(order[dims[at - 1]] - 1) > uint64_t(order[dim] - 1); --at) {
      dims[at] = dims[at - 1];
    }
    dims[at] = dim;
  }

  int last = -1;
  for (const size_t dim : std::span(dims, count)) {
    int64_t strides[kOperands];
    bool merges = last >= 0;
    for (int i = 0; i < kOperands; ++i) {
      strides[i] = broadcast_stride(*views[i], rank, dim);
      merges = merges && strides[i] == operands[i]->strides[last] * segment.sizes[last];
    }
    if (merges) {
      segment.sizes[last] *= logits.sizes[dim];
      continue;
    }
    if (++last == kMaxRank) return false;
    segment.sizes[last] = logits.sizes[dim];
    for (int i = 0; i < kOperands; ++i) operands[i]->strides[last] = strides[i];
  }
  if (last < 0) {
    segment.sizes[++last] = segment.size;
    for (Operand* operand : operands) operand->strides[0] = 0;
  }
  segment.rank = uint8_t(last + 1);

  for (int i = 0; i < kOperands; ++i) {
    operands[i]->data = views[i]->data;
    operands[i]->dtype = views[i]->dtype;
    // With no elements there is nothing to read, not even a constant.
    const bool read = views[i]->present && segment.size > 0;
    operands[i]->access = read ? classify(segment, *operands[i]) : Access::kAbsent;
  }
  return true;
}

}  // namespace fgan
