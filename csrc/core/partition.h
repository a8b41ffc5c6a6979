// How a segment is cut into tiles. The cut depends on the size alone, and partial sums are added
// in a fixed order, so no result depends on the number of threads or on their timing.
#pragma once

#include <algorithm>

#include "core/number.h"

namespace fgan {

FGAN_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

struct Partition {
  int64_t size, tile_size;

  // An empty segment has one empty tile, whose mean comes out as 0 / 0.
  FGAN_INLINE constexpr int64_t tiles() const { return size > 0 ? ceil_div(size, tile_size) : 1; }
  FGAN_INLINE constexpr int64_t begin(int64_t tile) const { return tile * tile_size; }
  FGAN_INLINE constexpr int64_t end(int64_t tile) const {
    return size - begin(tile) > tile_size ? begin(tile) + tile_size : size;
  }
};

// CPU tiles grow with the input: quickly to eight units, which hides what starting a tile costs,
// and then only so as to bound the memory for partial sums.
inline constexpr int64_t kCpuTileUnit = 2048, kMaxCpuTiles = 128;

constexpr Partition cpu_partition(int64_t size) {
  const auto units_for = [size](int64_t tiles) {
    return Partition{size, kCpuTileUnit * tiles}.tiles();
  };
  return {size,
          kCpuTileUnit * std::max(std::min<int64_t>(units_for(16), 8), units_for(kMaxCpuTiles))};
}

// On the GPU the tiles of all segments are dealt to the warps in turn. This is a warp's first
// tile in a segment whose own first tile went to warp `lead`; its next is `warps` further on.
FGAN_INLINE constexpr int first_tile_of(int warp, int lead, int warps) {
  return warp >= lead ? warp - lead : warp - lead + warps;
}

}  // namespace fgan
