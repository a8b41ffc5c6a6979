// One tensor of logits and its companions, described without torch.
#pragma once

#include <span>

#include "core/number.h"

namespace fgan {

enum class Dtype : uint8_t { kFloat64, kFloat32, kBfloat16, kFloat16, kByte, kInt32, kInt64 };

template <class T>
inline constexpr Dtype kDtypeOf = kIsFloat<T> ? Dtype::kFloat32 : Dtype::kFloat64;

FGAN_INLINE constexpr int size_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat64:
    case Dtype::kInt64: return 8;
    case Dtype::kFloat32:
    case Dtype::kInt32: return 4;
    case Dtype::kByte: return 1;
    default: return 2;
  }
}

enum class Access : uint8_t {
  kAbsent,
  kDense,     // element i is at offset i
  kConstant,  // every element is at offset 0
  kStrided,
};

// Dimensions that remain after merging; operands of a higher rank are copied first.
inline constexpr int kMaxRank = 4;

struct Operand {
  const void* data;
  int64_t strides[kMaxRank];  // in elements, innermost first; 0 where it broadcasts
  Dtype dtype;
  Access access;
};

// A count to divide by. Its other two forms spare a GPU's float kernels the work in double.
struct Divisor {
  double exact, reciprocal;
  float rounded;

  Divisor() = default;
  Divisor(double count) : exact(count), reciprocal(1 / count), rounded(float(count)) {}

  template <class T>
  FGAN_INLINE T as() const {
    if constexpr (kIsFloat<T>)
      return rounded;
    else
      return exact;
  }
};

struct Segment {
  Operand logits, weight, label, upstream;
  void* out;  // dense in the order of iteration; null if there is none
  int64_t size;
  int64_t sizes[kMaxRank];  // innermost first
  Divisor divisor;          // the size for a mean, else 1
  Dtype out_dtype;
  uint8_t rank;
  uint8_t side;  // which of the call's two terms applies: 0 for real, 1 for fake
};

struct Position {
  int64_t offset;
  int64_t run;  // elements from here to the end of the innermost dimension
};

FGAN_INLINE Position locate(const Segment& segment, const Operand& operand, int64_t index) {
  if (operand.access == Access::kDense) return {index, segment.size - index};
  Position position{0, 0};
  FGAN_ROLLED
  for (int dim = 0; dim < segment.rank; ++dim) {
    const int64_t outer = dim + 1 < segment.rank ? index / segment.sizes[dim] : 0;
    const int64_t inner = index - outer * segment.sizes[dim];
    position.offset += inner * operand.strides[dim];
    if (dim == 0) position.run = segment.sizes[0] - inner;
    index = outer;
  }
  return position;
}

// A tensor's memory in torch's terms, outermost dimension first.
struct View {
  const void* data = nullptr;
  Dtype dtype{};
  std::span<const int64_t> sizes{}, strides{};
  bool present = false;
};

// Fills in the operands and the shape. Iteration follows `order`, a stride for each dimension of
// the logits, from the smallest up. Returns false if more than kMaxRank dimensions remain.
bool arrange(Segment& segment, std::span<const int64_t> order, const View& logits,
             const View& weight = {}, const View& label = {}, const View& upstream = {});

}  // namespace fgan
