// The three matrix products of pairwise_loss, all of them torch's.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <memory>

namespace fgan {

struct TileShape {
  int64_t rows, columns;
};

// The longest embedding of which a tile's worth stays in a CPU core's cache.
int64_t most_cached_bytes();

// Any number of x's rows against one tile's worth of y's. The gradients are dense, and added to.
struct Strip {
  at::Tensor x, y;
  at::Tensor of_x, of_y;  // undefined for a frozen side
};

// Turns the dense scores of some of a strip's rows into slopes, in place.
using ToSlopes = c10::function_ref<void(void* scores, int64_t first_row, int64_t rows)>;

// One thread's products, with their scratch memory.
struct Products {
  virtual ~Products() = default;
  virtual void run(const Strip& strip, ToSlopes to_slopes) = 0;
};

// Slopes would not fit the range of float16.
inline at::ScalarType scores_dtype(at::ScalarType products) {
  return products == at::kHalf ? at::kFloat : products;
}

std::unique_ptr<Products> make_products(at::ScalarType products, const at::Tensor& x,
                                        TileShape largest);

// So many rows from `first` on, of a tensor that may be undefined.
inline at::Tensor rows_of(const at::Tensor& all, int64_t first, int64_t count) {
  return !all.defined() || count == all.size(0) ? all : all.narrow(0, first, count);
}

}  // namespace fgan
