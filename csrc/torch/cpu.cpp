// The CPU backend: picks the instruction set, and spreads tiles over torch's threads.
#include "torch/cpu.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "core/partition.h"
#include "cpu/kernels.h"
#include "cpu/pages.h"
#include "torch/backend.h"
#include "torch/pairwise.h"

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

template <class T>
class CpuPairWorker : public PairWorker<T> {
 public:
  explicit CpuPairWorker(const Job<T>& job) : job_(job) {}

  void run(PairTile<T> tile, const Tensor& of_bias) override {
    positive_offsets(tile, positives_);
    column_sums_.assign(of_bias.defined() ? tile.columns : 0, 0);
    tile.column_sums = of_bias.defined() ? column_sums_.data() : nullptr;
    static_cast<const cpu::KernelsOf<T>&>(kernels()).pairs(job_, tile, positives_, sums_);
    if (of_bias.defined()) {
      of_bias.add_(at::from_blob(tile.column_sums, {tile.columns}, at::dtype<T>()));
    }
  }

  Tensor sums() override {
    const Tensor result = at::detail::empty_cpu({4}, at::kDouble);
    *static_cast<PairSums<double>*>(result.mutable_data_ptr()) = sums_.values();
    return result;
  }

 private:
  const Job<T>& job_;
  std::vector<int> positives_;
  std::vector<T> column_sums_;
  PairSums<Sum> sums_{};
};

struct CpuPairs : PairDevice {
  explicit CpuPairs(c10::Device) {}

  int64_t threads() const override { return at::in_parallel_region() ? 1 : at::get_num_threads(); }
  // A tile stays in a core's second-level cache, beside its parts of x and y. Where those alone
  // outgrow it, the products take all the time, and larger ones run faster.
  TileShape tile_shape(int64_t bytes, TileShape most, int64_t width) const override {
    const int64_t side = bytes * width > most_cached_bytes() ? 2048 : 256;
    return {std::min(most.rows, side), std::min(most.columns, side)};
  }

  std::unique_ptr<PairWorker<float>> worker(const Job<float>& job, TileShape) const override {
    return std::make_unique<CpuPairWorker<float>>(job);
  }
  std::unique_ptr<PairWorker<double>> worker(const Job<double>& job, TileShape) const override {
    return std::make_unique<CpuPairWorker<double>>(job);
  }
};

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

void Cpu::sum(Call& call, TensorList scalars, TensorList slopes) const {
  const bool stats = scalars.size() > 1;
  const Tiles tiles = cut(call.describe(slopes));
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
  ListOp::implement<Backend<Cpu>::slopes>(library, "slopes_of");
  PairsOp::implement<pairs_on<CpuPairs>>(library, "pairs_of");
}

}  // namespace fgan
