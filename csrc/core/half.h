// float16 and bfloat16, held in the low 16 bits of each 32-bit lane. Narrowing rounds to nearest
// even. V is float or a vector of it.
#pragma once

#include "core/number.h"

namespace fgan {

template <class V>
FGAN_INLINE V from_bfloat16(Bits<V> stored) {
  return reinterpret<V>(stored << 16);
}

template <class V>
FGAN_INLINE Bits<V> to_bfloat16(V x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint16_t stored;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(stored) : "f"(x));
  return stored;
#else
  const Bits<V> bits = bits_of(x);
  return x == x ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : Bits<V>{} + 0x7fc0;
#endif
}

template <class V>
FGAN_INLINE V from_float16(Bits<V> stored) {
#if defined(__CUDA_ARCH__)
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(uint16_t(stored)));
  return x;
#else
  const Bits<V> body = (stored & 0x7fff) << 13, exponent = stored & 0x7c00;
  const V subnormal = reinterpret<V>(body + (113 << 23)) - 0x1p-14f;
  const V other = reinterpret<V>(exponent == 0x7c00 ? body + (224 << 23) : body + (112 << 23));
  return times_sign(exponent == 0 ? subnormal : other, reinterpret<V>(stored << 16));
#endif
}

template <class V>
FGAN_INLINE Bits<V> to_float16(V x) {
#if defined(__CUDA_ARCH__)
  uint16_t stored;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(x));
  return stored;
#else
  const V size = at_most(magnitude(x), 65536);
  const Bits<V> bits = bits_of(size);
  // At 0.5 the spacing of floats is that of float16's subnormals, so the addition rounds.
  const Bits<V> subnormal = bits_of(size + 0.5f) - bits_of(splat<V>(0.5f));
  const Bits<V> normal = (bits - (112 << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  const Bits<V> body = size < 0x1p-14f ? subnormal : x == x ? normal : Bits<V>{} + 0x7e00;
  return body | ((bits_of(x) >> 16) & 0x8000);
#endif
}

}  // namespace fgan
