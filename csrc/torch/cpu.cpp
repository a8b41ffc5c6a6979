// The CPU backend: picks the instruction set, and spreads tiles over torch's threads.
#include "torch/cpu.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>

#include <algorithm>

#include "core/partition.h"
#include "cpu/kernels.h"
#include "cpu/pages.h"
#include "torch/backend.h"

namespace fgan {
namespace {

// Torch's own choice, which honours ATEN_CPU_CAPABILITY.
const cpu::Kernels& kernels() {
#if defined(__x86_64__)
  static const cpu::Kernels& chosen = at::get_cpu_capability() == "AVX512" ? cpu::avx512
                                      : at::get_cpu_capability() == "AVX2" ? cpu::avx2
                                                                           : cpu::portable;
  return chosen;
#else
  return cpu::portable;
#endif
}

struct Tile {
  const Segment* segment;
  int64_t begin, end;
};

using Tiles = c10::SmallVector<Tile, 64>;

Tiles cut(std::span<const Segment> segments) {
  Tiles tiles;
  for (const Segment& segment : segments) {
    const Partition partition = cpu_partition(segment.size);
    for (int64_t t = 0; t < partition.tiles(); ++t) {
      tiles.push_back({&segment, partition.begin(t), partition.end(t)});
    }
  }
  return tiles;
}

// Float elements of a closed form that pay for waking one more thread.
constexpr int64_t kGrain = 16384;

// Calls work(tile index) for every tile. One side can cost twenty times the other, so each thread
// takes the same share of both, counted in elements.
template <class T, class Work>
void for_each_tile(const Job<T>& job, const Tiles& tiles, Work work) {
  const auto length = [](const Tile& tile) { return tile.end - tile.begin + 1; };
  int64_t on_side[2] = {};
  for (const Tile& tile : tiles) on_side[tile.segment->side] += length(tile);
  const int64_t shares =
      std::clamp<int64_t>((on_side[0] + on_side[1]) * job.cost() / kGrain, 1, 1024);
  at::parallel_for(0, shares, 1, [&](int64_t first, int64_t last) {
    int64_t before[2] = {};
    for (size_t t = 0; t < tiles.size(); ++t) {
      const int side = tiles[t].segment->side;
      const int64_t share = (before[side] + length(tiles[t]) / 2) * shares / on_side[side];
      before[side] += length(tiles[t]);
      if (share >= first && share < last) work(t);
    }
  });
}

}  // namespace

Tensor Cpu::scalar(at::ScalarType dtype) const {
  return at::detail::empty_cpu({}, dtype);
}

// As empty_like, without its two trips through the dispatcher in the usual case.
Tensor Cpu::like(const Tensor& logits, at::ScalarType dtype) const {
  Tensor result =
      logits.is_non_overlapping_and_dense()
          ? Tensor(at::detail::empty_strided_cpu(logits.sizes(), logits.strides(), dtype))
          : at::empty_like(logits, dtype);
  cpu::prefer_huge_pages(result.mutable_data_ptr(), result.nbytes());
  return result;
}

void Cpu::map(Call& call, int order, TensorList outputs) const {
  const Tiles tiles = cut(call.describe(outputs));
  call.with_job([&]<class T>(const Job<T>& job) {
    const auto kernel = static_cast<const cpu::KernelsOf<T>&>(kernels()).map;
    for_each_tile(job, tiles, [&](size_t t) {
      kernel(job, order, *tiles[t].segment, tiles[t].begin, tiles[t].end);
    });
  });
}

void Cpu::sum(Call& call, TensorList scalars, TensorList gradients) const {
  const bool stats = scalars.size() > 1;
  const Tiles tiles = cut(call.describe(gradients));
  c10::SmallVector<Tally, 64> tallies(tiles.size());
  call.with_job([&]<class T>(const Job<T>& job) {
    const auto kernel = static_cast<const cpu::KernelsOf<T>&>(kernels()).sum;
    for_each_tile(job, tiles, [&](size_t t) {
      tallies[t] = kernel(job, stats, *tiles[t].segment, tiles[t].begin, tiles[t].end);
    });
  });
  const auto finish = [&](auto totals) {
    for (size_t t = 0; t < tiles.size(); ++t) totals.add(*tiles[t].segment, tallies[t]);
    totals.write(call.results(scalars));
  };
  stats ? finish(Totals<kStatsChannels>{}) : finish(Totals<1>{});
}

const char* Cpu::instruction_set() {
  return kernels().name;
}

TORCH_LIBRARY_IMPL(fgan_ops, CPU, library) {
  Backend<Cpu>::register_in(library);
}

}  // namespace fgan
