// All that the kernels need from CUDA beyond thread indices, barriers, shuffles and copies.
// The tests replace this file to run the same kernels on the CPU.
#pragma once

#include <cuda_pipeline_primitives.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#define FGAN_PRAGMA(text) _Pragma(#text)
#define FGAN_UNROLL(count) FGAN_PRAGMA(unroll count)

namespace fgan::cuda {

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  const bool unbuilt =
      error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction;
  throw std::runtime_error(std::string("fgan_ops could not launch a CUDA kernel: ") +
                           cudaGetErrorString(error) +
                           (unbuilt ? ". Reinstall with this GPU in TORCH_CUDA_ARCH_LIST." : ""));
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int blocks, int threads, void* stream,
            const Arguments&... arguments) {
  kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
  check(cudaGetLastError());
}

// The blocks of this kernel that one multiprocessor of the current device holds at once.
template <class Kernel>
int resident_blocks(Kernel kernel, int threads) {
  int blocks = 0;
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, 0);
  check(cudaGetLastError());
  return blocks;
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace fgan::cuda
