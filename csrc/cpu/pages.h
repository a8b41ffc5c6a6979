// From 32 MiB on, malloc always maps new memory, and a fault for every 4 KiB of it costs many times
// what the loss does. Huge pages take one fault for 2 MiB.
#pragma once

#include <sys/mman.h>

#include <cstdint>

namespace fgan::cpu {

// Covers only whole huge pages inside the buffer, which is about to be written in full, so it takes
// no more memory. Only a hint, so failure is ignored.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  if (bytes < (32 << 20)) return;
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t begin = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (begin + kHuge - 1) / kHuge * kHuge,
                  last = (begin + bytes) / kHuge * kHuge;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace fgan::cpu
