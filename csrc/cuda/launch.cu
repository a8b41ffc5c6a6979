// Cuts a call into launches. Compiled once for each arithmetic type, named by FGAN_REAL.
#include "cuda/launch.h"

#include <algorithm>

#include "cuda/kernels.cuh"
#include "cuda/pairs.cuh"

namespace fgan::cuda {
namespace {

int64_t tiles_of(const Segment& segment) {
  return Partition{segment.size, kTile}.tiles();
}

// Whether one block finishes sooner than two launches would. For a closed form of dense floats,
// a cycle-level model of a V100 puts the break-even near 8,192 logits.
template <class T>
bool fits_one_block(const Job<T>& job, bool stats, std::span<const Segment> segments) {
  // A gather costs divisions and a load for each element.
  const auto cost_to_read = [](const Operand& operand) {
    return operand.access == Access::kAbsent ? 0 : operand.access == Access::kDense ? 1 : 3;
  };
  int64_t tiles = 0, work = 0;
  for (const Segment& segment : segments) {
    const int reading = cost_to_read(segment.logits) - 1 + cost_to_read(segment.weight) +
                        cost_to_read(segment.label);
    tiles += tiles_of(segment);
    work += tiles_of(segment) * (cost_of(job.terms[segment.side]) + reading + stats);
  }
  return segments.size() <= kBatch && (tiles <= 2 * kWarpsPerBlock || work * kTile <= 8192);
}

// Calls visit(segments, blocks) for each launch. The grid is never larger than what the device
// holds at once: no block waits for a second wave, and each pays for its reduction only once.
template <class Kernel, class Visitor>
void for_each_launch(Kernel kernel, std::span<const Segment> segments, const Queue& queue,
                     Visitor visit) {
  for (size_t at = 0; at < segments.size(); at += kBatch) {
    const auto some = segments.subspan(at, std::min<size_t>(kBatch, segments.size() - at));
    int64_t tiles = 0;
    for (const Segment& segment : some) tiles += tiles_of(segment);
    int64_t blocks = ceil_div(tiles, kWarpsPerBlock);
    if (blocks > queue.multiprocessors) {
      blocks = std::min<int64_t>(blocks, queue.multiprocessors * resident_blocks(kernel, kThreads));
    }
    visit(some, int(blocks));
  }
}

template <class T>
Batch<T> deal(const Job<T>& job, std::span<const Segment> segments, int blocks) {
  Batch<T> batch{job, {}, {}, int(segments.size())};
  int64_t tiles = 0;
  for (int s = 0; s < batch.count; ++s) {
    batch.segments[s] = segments[s];
    batch.lead[s] = int(tiles % (blocks * kWarpsPerBlock));
    tiles += tiles_of(segments[s]);
  }
  return batch;
}

template <int Channels, class T>
void sum_channels(const Job<T>& job, std::span<const Segment> segments, const Results& results,
                  const Allocate& allocate, const Queue& queue) {
  const auto kernel = sum_kernel<Channels, T>;
  if (fits_one_block(job, Channels > 1, segments)) {
    return launch(kernel, 1, kThreads, queue.stream, deal(job, segments, 1), nullptr, results);
  }
  int count = 0;
  for_each_launch(kernel, segments, queue, [&](auto, int blocks) { count += blocks; });
  using Part = Partial<Channels, T>;
  Part *const partials = static_cast<Part*>(allocate(count * sizeof(Part))), *next = partials;
  for_each_launch(kernel, segments, queue, [&](std::span<const Segment> some, int blocks) {
    launch(kernel, blocks, kThreads, queue.stream, deal(job, some, blocks), next, results);
    next += blocks;
  });
  launch(finish_kernel<Channels, T>, 1, kWarp, queue.stream, partials, count, results);
}

}  // namespace

template <class T>
void Launcher<T>::map(const Job<T>& job, int order, std::span<const Segment> segments) const {
  const auto kernel = order == 0   ? map_kernel<0, T>
                      : order == 1 ? map_kernel<1, T>
                                   : map_kernel<2, T>;
  for_each_launch(kernel, segments, queue, [&](std::span<const Segment> some, int blocks) {
    launch(kernel, blocks, kThreads, queue.stream, deal(job, some, blocks));
  });
}

template <class T>
void Launcher<T>::sum(const Job<T>& job, bool stats, std::span<const Segment> segments,
                      const Results& results, const Allocate& allocate) const {
  (stats ? sum_channels<kStatsChannels, T> : sum_channels<1, T>)(job, segments, results, allocate,
                                                                 queue);
}

template <class T>
PairGrid Launcher<T>::pair_grid(int64_t rows, int64_t columns) const {
  const int64_t strips = ceil_div(columns, kTile);
  const int warps =
      queue.multiprocessors * resident_blocks(pairs_kernel<T>, kThreads) * kWarpsPerBlock;
  const int64_t groups = std::clamp<int64_t>(warps / strips, 1, rows);
  return {int(groups), int(ceil_div(strips * groups, kWarpsPerBlock))};
}

template <class T>
void Launcher<T>::pairs(const Job<T>& job, const PairTile<T>& tile, PairGrid grid,
                        PairSums<double>* sums) const {
  launch(pairs_kernel<T>, grid.blocks, kThreads, queue.stream, job, tile, grid.groups, sums);
}

template struct Launcher<FGAN_REAL>;

}  // namespace fgan::cuda
