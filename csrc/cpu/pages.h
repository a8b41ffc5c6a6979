// A large new tensor often has no pages yet, and a fault for each costs more than the loss. Where
// a sample page is missing, each thread asks for its tile's pages in one call. Both calls are
// only hints, so their failure is ignored.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "core/segment.h"

namespace fgan::cpu {

#if defined(MADV_POPULATE_WRITE)
inline const uintptr_t kPageMask = ~uintptr_t(sysconf(_SC_PAGESIZE) - 1);

inline uintptr_t address_in_output(const Segment& segment, int64_t index) {
  return reinterpret_cast<uintptr_t>(segment.out) + index * size_of(segment.out_dtype);
}

inline bool lacks_pages(const Segment& segment) {
  if (segment.size < (1 << 18)) return false;
  unsigned char resident = 1;
  mincore(reinterpret_cast<void*>(address_in_output(segment, segment.size / 4 * 3) & kPageMask), 1,
          &resident);
  return !(resident & 1);
}

inline void request_pages(const Segment& segment, int64_t begin, int64_t end) {
  const uintptr_t first = address_in_output(segment, begin) & kPageMask;
  madvise(reinterpret_cast<void*>(first), address_in_output(segment, end) - first,
          MADV_POPULATE_WRITE);
}
#else
inline bool lacks_pages(const Segment&) {
  return false;
}
inline void request_pages(const Segment&, int64_t, int64_t) {}
#endif

}  // namespace fgan::cpu
