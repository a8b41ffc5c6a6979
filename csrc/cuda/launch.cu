// Cuts a call into launches. Compiled once for each arithmetic type, named by FGAN_REAL.
#include "cuda/launch.h"

#include <algorithm>

#include "cuda/kernels.cuh"

namespace fgan::cuda {
namespace {

// Whether one block finishes sooner than a second launch and its scratch could be arranged.
template <class T>
bool fits_one_block(const Job<T>& job, std::span<const Segment> segments) {
  int64_t elements = 0;
  for (const Segment& segment : segments) elements += segment.size;
  return segments.size() <= kBatch && elements <= std::max(16384, 65536 / job.cost());
}

// Calls visit(segments, blocks) for each launch. The grid is never larger than what the device
// holds at once: each thread then pays for its block's reduction only once.
template <class Visitor>
void for_each_launch(std::span<const Segment> segments, const Queue& queue, Visitor visit) {
  for (size_t at = 0; at < segments.size(); at += kBatch) {
    const auto some = segments.subspan(at, std::min<size_t>(kBatch, segments.size() - at));
    int64_t tiles = 0;
    for (const Segment& segment : some) tiles += Partition{segment.size, kTile}.tiles();
    const int64_t resident = queue.multiprocessors * kBlocksPerMultiprocessor;
    visit(some, int(std::min(ceil_div(tiles, kWarpsPerBlock), resident)));
  }
}

template <class T>
Batch<T> deal(const Job<T>& job, std::span<const Segment> segments, int blocks) {
  Batch<T> batch{job, {}, {}, int(segments.size())};
  int64_t tiles = 0;
  for (int s = 0; s < batch.count; ++s) {
    batch.segments[s] = segments[s];
    batch.lead[s] = int(tiles % (blocks * kWarpsPerBlock));
    tiles += Partition{segments[s].size, kTile}.tiles();
  }
  return batch;
}

template <int Channels, class T>
void sum_channels(const Job<T>& job, std::span<const Segment> segments, const Results& results,
                  void* scratch, const Queue& queue) {
  const auto kernel = sum_kernel<Channels, T>;
  if (fits_one_block(job, segments)) {
    return launch(kernel, 1, kThreads, queue.stream, deal(job, segments, 1), nullptr, results);
  }
  auto* partials = static_cast<Totals<Channels>*>(scratch);
  int64_t count = 0;
  for_each_launch(segments, queue, [&](std::span<const Segment> some, int blocks) {
    launch(kernel, blocks, kThreads, queue.stream, deal(job, some, blocks), partials + count,
           results);
    count += blocks;
  });
  launch(finish_kernel<Channels, T>, 1, kThreads, queue.stream, partials, count, results);
}

}  // namespace

template <class T>
void Launcher<T>::map(const Job<T>& job, int order, std::span<const Segment> segments) const {
  const auto kernel = order == 0   ? map_kernel<0, T>
                      : order == 1 ? map_kernel<1, T>
                                   : map_kernel<2, T>;
  for_each_launch(segments, queue, [&](std::span<const Segment> some, int blocks) {
    launch(kernel, blocks, kThreads, queue.stream, deal(job, some, blocks));
  });
}

template <class T>
size_t Launcher<T>::scratch_bytes(const Job<T>& job, std::span<const Segment> segments) const {
  if (fits_one_block(job, segments)) return 0;
  size_t partials = 0;
  for_each_launch(segments, queue,
                  [&](std::span<const Segment>, int blocks) { partials += blocks; });
  return partials * sizeof(Totals<kStatsChannels>);
}

template <class T>
void Launcher<T>::sum(const Job<T>& job, bool stats, std::span<const Segment> segments,
                      const Results& results, void* scratch) const {
  (stats ? sum_channels<kStatsChannels, T> : sum_channels<1, T>)(job, segments, results, scratch,
                                                                 queue);
}

template struct Launcher<FGAN_REAL>;

}  // namespace fgan::cuda
