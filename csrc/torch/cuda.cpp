// The CUDA backend: torch's device, stream and allocator around the launchers.
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "cuda/launch.h"
#include "torch/backend.h"

namespace fgan {
namespace {

class Cuda {
 public:
  explicit Cuda(c10::Device device) : device_(device), guard_(device) {
    queue_.stream = c10::cuda::getCurrentCUDAStream(device.index()).stream();
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&queue_.multiprocessors, cudaDevAttrMultiProcessorCount,
                                          device.index()));
  }

  Tensor scalar(at::ScalarType dtype) const {
    return at::empty({}, at::device(device_).dtype(dtype));
  }

  Tensor like(const Tensor& logits, at::ScalarType dtype) const {
    return at::empty_like(logits, dtype);
  }

  void map(Call& call, int order, TensorList outputs) const {
    call.with_job([&]<class T>(const Job<T>& job) {
      cuda::Launcher<T>{queue_}.map(job, order, call.describe(outputs));
    });
  }

  void sum(Call& call, TensorList scalars) const {
    // Torch's allocator is ordered by stream and aware of graphs, so this may be freed at once.
    Tensor scratch;
    const auto allocate = [&](size_t bytes) {
      scratch = at::empty({int64_t(bytes)}, at::device(device_).dtype(at::kByte));
      return scratch.mutable_data_ptr();
    };
    call.with_job([&]<class T>(const Job<T>& job) {
      cuda::Launcher<T>{queue_}.sum(job, scalars.size() > 1, call.describe({}),
                                    call.results(scalars), allocate);
    });
  }

 private:
  c10::Device device_;
  c10::cuda::CUDAGuard guard_;
  cuda::Queue queue_{};
};

}  // namespace

TORCH_LIBRARY_IMPL(fgan_ops, CUDA, library) {
  Backend<Cuda>::register_in(library);
}

}  // namespace fgan
