#include "torch/products.h"

#include <ATen/TensorOperators.h>
#include <ATen/Version.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/mul.h>

#include <algorithm>

#include "core/partition.h"

namespace fgan {
namespace {

using at::Tensor;

// sum = beta sum + a b, summed in the dtype of `sum`. The CPU has no such product of halves.
void add_product(Tensor sum, const Tensor& a, const Tensor& b, int beta = 1) {
  const at::ScalarType dtype = sum.scalar_type();
  if (a.scalar_type() == dtype || a.is_cpu()) {
    at::addmm_out(sum, sum, a.to(dtype), b.to(dtype), beta);
  } else {
    at::addmm_out(sum, sum, a, b, dtype, beta);
  }
}

// Through addmm, on any device and in any dtype.
class TensorProducts : public Products {
 public:
  TensorProducts(at::ScalarType dtype, at::Device device, TileShape largest)
      : dtype_(dtype),
        buffer_(at::empty({largest.rows, largest.columns},
                          at::device(device).dtype(scores_dtype(dtype)))) {}

  void run(const Strip& strip, ToSlopes to_slopes) override {
    const Tensor y = strip.y.to(dtype_);
    for (int64_t first = 0; first < strip.x.size(0); first += buffer_.size(0)) {
      const int64_t rows = std::min(buffer_.size(0), strip.x.size(0) - first);
      const Tensor x = rows_of(strip.x, first, rows).to(dtype_);
      Tensor slopes = buffer_.as_strided({rows, y.size(0)}, {y.size(0), 1});
      add_product(slopes, x, y.t(), /*beta=*/0);
      to_slopes(slopes.mutable_data_ptr(), first, rows);
      if (!strip.of_x.defined() && !strip.of_y.defined()) continue;

      // For float16, the largest slope is moved to the top of its range meanwhile.
      Tensor unit;
      if (dtype_ == at::kHalf) {
        unit = at::linalg_vector_norm(slopes, kInfinity).clamp(1e-30, 1e38) * 0x1p-15;
        Tensor halves = at::empty(slopes.sizes(), x.options());
        slopes = at::mul_out(halves, slopes, unit.reciprocal());
      }
      const auto add = [&](const Tensor& gradient, const Tensor& a, const Tensor& b) {
        if (!unit.defined()) return add_product(gradient, a, b);
        const Tensor scaled = at::empty(gradient.sizes(), gradient.options());
        add_product(scaled, a, b, /*beta=*/0);
        gradient.addcmul_(scaled, unit);
      };
      if (strip.of_x.defined()) add(rows_of(strip.of_x, first, rows), slopes, y);
      if (strip.of_y.defined()) add(strip.of_y, slopes.t(), x);
    }
  }

 private:
  at::ScalarType dtype_;
  Tensor buffer_;
};

struct Matrix {
  float* data;
  int64_t rows, columns, row_step, column_step = 1;

  static Matrix of(const Tensor& x) {
    return {const_cast<float*>(x.const_data_ptr<float>()), x.size(0), x.size(1), x.stride(0),
            x.stride(1)};
  }
  Matrix transposed() const { return {data, columns, rows, column_step, row_step}; }
};

// merge(to[i, j], from[i, j]) wherever both have an element. The rows of `to` are dense.
template <class Merge>
void combine(const Matrix to, const Matrix from, Merge merge) {
  const int64_t rows = std::min(to.rows, from.rows), columns = std::min(to.columns, from.columns);
  const auto over = [&](int64_t first, auto count, auto step) {
    for (int64_t i = 0; i < rows; ++i) {
      float* __restrict out = to.data + i * to.row_step + first;
      const float* in = from.data + i * from.row_step + first * step;
      for (int64_t j = 0; j < count; ++j) merge(out[j], in[j * step]);
    }
  };
  if (from.column_step == 1) return over(0, columns, std::integral_constant<int, 1>());
  // A few columns at a time, so that the cache lines of a transposed source stay while they serve.
  constexpr std::integral_constant<int, 8> kBand;
  int64_t first = 0;
  for (; first + kBand <= columns; first += kBand) over(first, kBand, from.column_step);
  over(first, columns - first, from.column_step);
}

void add(const Matrix& to, const Matrix& from) {
  combine(to, from, [](float& sum, float x) { sum += x; });
}

// `from` as a dense matrix of the shape of `room`, padded with zeros. It is copied only if need be.
Matrix fitted(const Matrix& from, const Matrix& room) {
  const bool fills = from.rows >= room.rows && from.columns >= room.columns;
  if (fills && from.row_step == room.row_step && from.column_step == 1) {
    return {from.data, room.rows, room.columns, room.row_step};
  }
  if (!fills) std::fill_n(room.data, room.rows * room.columns, 0.f);
  combine(room, from, [](float& to, float x) { to = x; });
  return room;
}

void multiply(const Matrix& a, const Matrix& b, const Matrix& result, bool accumulate = false) {
  at::native::cpublas::brgemm(a.rows, b.columns, a.columns, a.row_step, b.row_step, result.row_step,
                              accumulate, a.data, b.data, result.data);
}

// For float32 on the CPU, through the product that torch's own tiled kernels use. It packs nothing
// again for each call, and has AVX-512 where addmm's library has not: twice as fast on AMD. It
// takes no transposed operand, so y's gradient is formed transposed.
class CachedProducts : public Products {
 public:
  CachedProducts(int64_t width, TileShape largest)
      : width_(width), rows_(padded(largest.rows)), columns_(padded(largest.columns)) {
    memory_ = at::empty({2 * rows_ * columns_ + (rows_ + 3 * columns_) * width_}, at::kFloat);
  }

  void run(const Strip& strip, ToSlopes to_slopes) override {
    float* next = memory_.mutable_data_ptr<float>();
    const auto take = [&](int64_t size) { return std::exchange(next, next + size); };
    const auto dense = [](float* data, int64_t rows, int64_t columns) {
      return Matrix{data, rows, columns, columns};
    };
    const int64_t columns = padded(strip.y.size(0));
    const Tensor wide_y = strip.y.to(at::kFloat);
    const Matrix given_y = Matrix::of(wide_y);
    const Matrix y_t = fitted(given_y.transposed(), dense(take(columns * width_), width_, columns));
    Matrix y = dense(take(columns * width_), columns, width_);
    const Matrix of_y_t = dense(take(columns * width_), width_, columns);
    if (strip.of_x.defined()) y = fitted(given_y, y);
    float *const tile = take(rows_ * columns), *const unpadded = take(rows_ * columns);
    float* const spare = take(rows_ * width_);

    for (int64_t first = 0; first < strip.x.size(0); first += rows_) {
      const int64_t count = std::min(rows_, strip.x.size(0) - first), rows = padded(count);
      const Tensor wide_x = rows_of(strip.x, first, count).to(at::kFloat);
      const Matrix x = Matrix::of(wide_x), scores = dense(tile, rows, columns);
      multiply(fitted(x, dense(spare, rows, width_)), y_t, scores);
      const Matrix found = fitted(scores, dense(unpadded, count, given_y.rows));
      to_slopes(found.data, first, count);
      const Matrix slopes = found.data == tile ? scores : fitted(found, scores);
      std::fill(tile + count * columns, tile + rows * columns, 0.f);  // NaN, if y is infinite
      if (strip.of_x.defined()) {
        multiply(slopes, y, dense(spare, rows, width_));
        add(Matrix::of(rows_of(strip.of_x, first, count)), dense(spare, rows, width_));
      }
      if (strip.of_y.defined()) {
        multiply(fitted(x.transposed(), dense(spare, width_, rows)), slopes, of_y_t, first > 0);
      }
    }
    if (strip.of_y.defined()) add(Matrix::of(strip.of_y), of_y_t.transposed());
  }

 private:
  // Torch compiles and keeps a kernel for each shape, so the shapes are made few.
  static int64_t padded(int64_t size) { return ceil_div(size, 16) * 16; }

  int64_t width_, rows_, columns_;
  Tensor memory_;
};

}  // namespace

// Cores with AVX-512 have second-level caches of 1 MiB or more, and others often half of that.
int64_t most_cached_bytes() {
  static const int64_t bytes = at::get_cpu_capability() == "AVX512" ? 4096 : 1024;
  return bytes;
}

std::unique_ptr<Products> make_products(at::ScalarType products, const Tensor& x,
                                        TileShape largest) {
  const int64_t bytes = x.size(1) * int64_t{sizeof(float)};
  if (x.is_cpu() && products == at::kFloat && bytes > 0 && bytes <= most_cached_bytes()) {
    return std::make_unique<CachedProducts>(x.size(1), largest);
  }
  return std::make_unique<TensorProducts>(products, x.device(), largest);
}

}  // namespace fgan
