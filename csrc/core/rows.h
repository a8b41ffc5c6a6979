// Looks up one row of a table for each lane.
#pragma once

#include "core/number.h"

namespace fgan {

inline constexpr int kRowWidth = 8;

template <class T>
struct alignas(16) Row {
  T at[kRowWidth];
};

#if defined(__FMA__) && !defined(__CUDACC__)
// Whole rows and a transposition take a fraction of the time of eight gathers.
template <class V>
FGAN_INLINE void transpose_rows(const Row<float>* rows, Bits<V> index, V (&columns)[kRowWidth]) {
  constexpr int kCount = sizeof(V) / sizeof(float);
  uint32_t offsets[kCount];
  const Bits<V> in_floats = index * kRowWidth;
  memcpy(offsets, &in_floats, sizeof(offsets));
  asm("" : "+m"(offsets));  // reading lanes back from memory is cheaper than extracting them
  const float* const first = rows->at;
  FGAN_UNROLLED
  for (int half = 0; half < kRowWidth; half += 4) {
    // Each 128 bits of quads[k] are half a row, and the shuffles transpose within them.
    V quads[4];
    FGAN_UNROLLED
    for (int k = 0; k < 4; ++k) {
      const auto part = [&](int i) FGAN_INLINE_LAMBDA {
        return _mm_load_ps(first + offsets[4 * i + k] + half);
      };
#if defined(__AVX512F__)
      __m512 x = _mm512_maskz_broadcast_f32x4(0xffff, part(0));
      x = _mm512_mask_broadcast_f32x4(x, 0x00f0, part(1));
      x = _mm512_mask_broadcast_f32x4(x, 0x0f00, part(2));
      quads[k] = _mm512_mask_broadcast_f32x4(x, 0xf000, part(3));
#define FGAN_SHUFFLE(a, b, pattern) _mm512_maskz_shuffle_ps(0xffff, a, b, pattern)
#else
      quads[k] = _mm256_set_m128(part(1), part(0));
#define FGAN_SHUFFLE _mm256_shuffle_ps
#endif
    }
    const V low[] = {FGAN_SHUFFLE(quads[0], quads[1], 0x44),
                     FGAN_SHUFFLE(quads[2], quads[3], 0x44)};
    const V high[] = {FGAN_SHUFFLE(quads[0], quads[1], 0xee),
                      FGAN_SHUFFLE(quads[2], quads[3], 0xee)};
    columns[half] = FGAN_SHUFFLE(low[0], low[1], 0x88);
    columns[half + 1] = FGAN_SHUFFLE(low[0], low[1], 0xdd);
    columns[half + 2] = FGAN_SHUFFLE(high[0], high[1], 0x88);
    columns[half + 3] = FGAN_SHUFFLE(high[0], high[1], 0xdd);
#undef FGAN_SHUFFLE
  }
}
#endif

// Row index[i] of `rows`, in lane i.
template <class T, class V>
FGAN_INLINE void look_up(const Row<T>* rows, Bits<V> index, V (&columns)[kRowWidth]) {
  if constexpr (std::is_arithmetic_v<V>) {
    const Row<T> row = rows[index];
    for (int c = 0; c < kRowWidth; ++c) columns[c] = row.at[c];
#if defined(__FMA__) && !defined(__CUDACC__)
  } else if constexpr (kIsFloat<V>) {
    transpose_rows(rows, index, columns);
#endif
  } else {
    const auto column = [&]<size_t... I>(int c, std::index_sequence<I...>)
                            FGAN_INLINE_LAMBDA { return V{rows[index[I]].at[c]...}; };
    FGAN_UNROLLED
    for (int c = 0; c < kRowWidth; ++c)
      columns[c] = column(c, std::make_index_sequence<sizeof(V) / sizeof(T)>());
  }
}

}  // namespace fgan
