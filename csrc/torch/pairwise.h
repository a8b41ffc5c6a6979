// pairwise_loss, a tile at a time: a matrix product forms the scores, a kernel turns them into
// slopes, and two more products add to the gradients while the tile is still in cache.
#pragma once

#include <memory>

#include "core/pairs.h"
#include "torch/call.h"
#include "torch/products.h"

namespace fgan {

// One thread's use of a device's kernel.
template <class T>
struct PairWorker {
  virtual ~PairWorker() = default;
  // Adds the tile's column sums to `of_bias`, if that is defined.
  virtual void run(PairTile<T> tile, const Tensor& of_bias) = 0;
  // The PairSums<double> of all its tiles.
  virtual Tensor sums() = 0;
};

struct PairDevice {
  virtual ~PairDevice() = default;
  virtual int64_t threads() const = 0;
  // For scores of so many bytes each, of embeddings so wide.
  virtual TileShape tile_shape(int64_t bytes, TileShape most, int64_t width) const = 0;
  virtual std::unique_ptr<PairWorker<float>> worker(const Job<float>&, TileShape largest) const = 0;
  virtual std::unique_ptr<PairWorker<double>> worker(const Job<double>&,
                                                     TileShape largest) const = 0;
};

struct PairArguments {
  const Choice& term;
  const Tensor &x, &y;
  const Optional &scale, &bias, &positives;
  bool mean;
  at::ScalarType products;
  int64_t wanted;
};

// With no device, this only checks the arguments and allocates the results.
PairResults pairwise(const PairArguments& arguments, const PairDevice* device);

// The op on a Device, which is a PairDevice that is made from a c10::Device, or void.
template <class Device>
PairResults pairs_on(c10::DispatchKeySet, const Choice& term, const Tensor& x, const Tensor& y,
                     const Optional& scale, const Optional& bias, const Optional& positives,
                     bool mean, at::ScalarType products, int64_t wanted) {
  const PairArguments arguments{term, x, y, scale, bias, positives, mean, products, wanted};
  if constexpr (std::is_void_v<Device>) {
    return pairwise(arguments, nullptr);
  } else {
    const Device device(x.device());
    return pairwise(arguments, &device);
  }
}

}  // namespace fgan
