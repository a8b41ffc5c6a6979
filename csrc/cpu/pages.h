// From 32 MiB on, malloc always returns memory that has no pages yet, and a fault for each page
// costs more than the loss does. Asking for a tile's pages in one call saves a sixth of the time.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "core/segment.h"

namespace fgan::cpu {

// Only a hint, so failure is ignored.
inline void request_output_pages([[maybe_unused]] const Segment& segment,
                                 [[maybe_unused]] int64_t begin, [[maybe_unused]] int64_t end) {
#if defined(MADV_POPULATE_WRITE)
  const int bytes = size_of(segment.out_dtype);
  if (!segment.out || segment.size * bytes < (32 << 20)) return;
  const uintptr_t out = reinterpret_cast<uintptr_t>(segment.out), page = sysconf(_SC_PAGESIZE);
  const uintptr_t first = (out + begin * bytes) / page * page;
  madvise(reinterpret_cast<void*>(first), out + end * bytes - first, MADV_POPULATE_WRITE);
#endif
}

}  // namespace fgan::cpu
