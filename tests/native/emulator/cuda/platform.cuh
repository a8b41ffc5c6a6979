// A stand-in for CUDA. Each thread of a block is a fibre that runs until it has to wait at a
// barrier or a shuffle; blocks run one after another.
#pragma once

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define FGAN_UNROLL(count)

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

template <class Word>
void __stwb(Word* to, Word word) {
  *to = word;
}

struct Index {
  unsigned x;
};
inline Index threadIdx, blockIdx, gridDim;

namespace emulator {

inline constexpr int kMaxThreads = 1024, kWarp = 32, kStackBytes = 1 << 17;

struct Barrier {
  int arrived = 0, generation = 0;
};

inline int launches = 0;
inline int threads, finished, progress;
inline bool done[kMaxThreads];
inline ucontext_t scheduler, fibres[kMaxThreads];
inline Barrier of_block, of_warp[kMaxThreads / kWarp];
inline double exchanged[kMaxThreads];
inline std::function<void()> body;

// Each thread's asynchronous copies, by group. They land as late as CUDA allows.
struct Copy {
  uint4* to;
  const uint4* from;
};
inline std::vector<Copy> open_copies[kMaxThreads];
inline std::deque<std::vector<Copy>> copy_groups[kMaxThreads];

inline void require(bool condition, const char* fault) {
  if (!condition) std::fprintf(stderr, "%s\n", fault), std::abort();
}

inline void wait(Barrier& barrier, int parties) {
  const int generation = barrier.generation;
  ++progress;
  if (++barrier.arrived == parties) barrier = {0, generation + 1};
  while (barrier.generation == generation) swapcontext(&fibres[threadIdx.x], &scheduler);
}

inline void run_block() {
  static std::vector<char> stacks(size_t{kMaxThreads} * kStackBytes);
  for (int t = 0; t < threads; ++t) {
    getcontext(&fibres[t]);
    fibres[t].uc_stack = {&stacks[size_t(t) * kStackBytes], 0, kStackBytes};
    fibres[t].uc_link = &scheduler;
    done[t] = false;
    copy_groups[t].clear();
    makecontext(&fibres[t], [] { body(), done[threadIdx.x] = true, ++finished, ++progress; }, 0);
  }
  for (finished = 0; finished < threads;) {
    progress = 0;
    // Thread 0 gathers results, so it goes first: a missing barrier then shows.
    for (threadIdx.x = 0; int(threadIdx.x) < threads; ++threadIdx.x) {
      if (!done[threadIdx.x]) swapcontext(&scheduler, &fibres[threadIdx.x]);
    }
    require(progress > 0, "deadlock: some threads skipped a barrier or a shuffle");
  }
}

}  // namespace emulator

inline void __syncthreads() {
  emulator::wait(emulator::of_block, emulator::threads);
}

inline void __pipeline_memcpy_async(uint4* to, const void* from, size_t bytes) {
  emulator::require(bytes == sizeof(uint4), "only copies of 16 bytes are emulated");
  memset(to, 0xff, bytes);
  emulator::open_copies[threadIdx.x].push_back({to, static_cast<const uint4*>(from)});
}

inline void __pipeline_commit() {
  emulator::copy_groups[threadIdx.x].emplace_back().swap(emulator::open_copies[threadIdx.x]);
}

inline void __pipeline_wait_prior(size_t pending) {
  for (auto& groups = emulator::copy_groups[threadIdx.x]; groups.size() > pending;
       groups.pop_front()) {
    for (const emulator::Copy& copy : groups.front()) *copy.to = *copy.from;
  }
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance) {
  using namespace emulator;
  require(mask == ~0u, "only whole warps are emulated");
  const int self = int(threadIdx.x);
  exchanged[self] = value;
  wait(of_warp[self / kWarp], kWarp);
  const T received = self % kWarp + distance < kWarp ? T(exchanged[self + distance]) : value;
  wait(of_warp[self / kWarp], kWarp);
  return received;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  using namespace emulator;
  require(mask == ~0u, "only whole warps are emulated");
  const int self = int(threadIdx.x), first = self / kWarp * kWarp;
  exchanged[self] = vote;
  wait(of_warp[self / kWarp], kWarp);
  unsigned votes = 0;
  for (int lane = 0; lane < kWarp; ++lane) votes |= unsigned(exchanged[first + lane]) << lane;
  wait(of_warp[self / kWarp], kWarp);
  return votes;
}

namespace fgan::cuda {

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int blocks, int threads, void*,
            const Arguments&... arguments) {
  emulator::require(blocks > 0 && threads <= emulator::kMaxThreads, "invalid launch configuration");
  ++emulator::launches;
  emulator::threads = threads;
  emulator::body = [&] { kernel(arguments...); };
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) emulator::run_block();
}

template <class Kernel>
int resident_blocks(Kernel, int) {
  return 2;
}

// A real read, so that the address sanitizer sees it.
inline void prefetch(const void* address) {
  static_cast<void>(*static_cast<const volatile char*>(address));
}

}  // namespace fgan::cuda
