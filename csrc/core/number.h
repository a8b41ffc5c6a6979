// The number types that the mathematics is written on. V is float, double, or a compiler vector
// of either; arithmetic, comparisons and ?: mean the same on all four.
//
// Contraction is off in every build, so the only fused operations are the mul_add calls, and a
// result does not depend on which loop it was inlined into.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__CUDACC__)
#define FGAN_INLINE __host__ __device__ __forceinline__
#define FGAN_OUTLINE FGAN_INLINE  // a call would spill registers
#define FGAN_INLINE_LAMBDA
#elif defined(__SANITIZE_ADDRESS__)  // where forced inlining takes minutes to compile
#define FGAN_INLINE inline
#define FGAN_OUTLINE
#define FGAN_INLINE_LAMBDA
#else
// Forced inlining also keeps the linker from sharing one copy between instruction sets.
#define FGAN_INLINE inline __attribute__((always_inline))
#define FGAN_OUTLINE __attribute__((noinline))
#define FGAN_INLINE_LAMBDA __attribute__((always_inline))
#endif

#if defined(__FMA__) && !defined(__CUDACC__)
#include <immintrin.h>
#elif defined(__aarch64__) && !defined(__CUDACC__)
#include <arm_neon.h>
#endif

#if defined(__CUDA_ARCH__)
#define FGAN_ROLLED _Pragma("unroll 1")
#else
#define FGAN_ROLLED
#endif

#if defined(__CUDACC__)
#define FGAN_UNROLLED
#else
#define FGAN_UNROLLED _Pragma("GCC unroll 8")
#endif

namespace fgan {

template <class T>
struct Format;

template <>
struct Format<float> {
  using Unsigned = uint32_t;
  static constexpr int kMantissaBits = 23;
  static constexpr int kBias = 127;
  static constexpr float kMin = 0x1p-126f, kMax = 0x1.fffffep127f;
  static constexpr float kLogMax = 88.72f;       // just under log(kMax)
  static constexpr float kLogZero = -88.f;       // rounds to 2^-kBias, whose bits are those of zero
  static constexpr float kExpLimit = 174.f;      // 2^n is still a product of two normal numbers
  static constexpr float kDeepTail = 80.f;       // e^-x is normal, and far below rounding
  static constexpr float kLn2Hi = 0x1.62e4p-1f;  // short enough to multiply exponents exactly
  static constexpr float kLn2Lo = 1.42860682e-6f;
};

template <>
struct Format<double> {
  using Unsigned = uint64_t;
  static constexpr int kMantissaBits = 52;
  static constexpr int kBias = 1023;
  static constexpr double kMin = 0x1p-1022, kMax = 0x1.fffffffffffffp1023;
  static constexpr double kLogMax = 709.78;
  static constexpr double kLogZero = -709.;
  static constexpr double kExpLimit = 1415.;
  static constexpr double kDeepTail = 700.;
  static constexpr double kLn2Hi = 0x1.62e42feep-1;
  static constexpr double kLn2Lo = 1.90821492927058770002e-10;
};

inline constexpr double kLn2 = 0.693147180559945309417;
inline constexpr double kInfinity = __builtin_huge_val();

template <class V>
struct Lanes {
  using Scalar = V;
  using Bits = typename Format<V>::Unsigned;
};

#if !defined(__CUDACC__)
template <class T, int Count>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Count * sizeof(T))));
};

template <class V>
  requires(!std::is_arithmetic_v<V>)
struct Lanes<V> {
  using Scalar = std::remove_cvref_t<decltype(std::declval<V>()[0])>;
  using Bits =
      typename VectorOf<typename Format<Scalar>::Unsigned, sizeof(V) / sizeof(Scalar)>::Type;
};
#endif

template <class V>
using Scalar = typename Lanes<V>::Scalar;
template <class V>
using Bits = typename Lanes<V>::Bits;
template <class V>
inline constexpr bool kIsFloat = std::is_same_v<Scalar<V>, float>;

template <class To, class From>
FGAN_INLINE To reinterpret(const From& from) {
  static_assert(sizeof(To) <= sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

template <class V>
FGAN_INLINE Bits<V> bits_of(V x) {
  return reinterpret<Bits<V>>(x);
}

// x in every lane; a V passes through.
template <class V, class X>
FGAN_INLINE V splat(X x) {
  if constexpr (std::is_same_v<V, X>) {
    return x;
  } else {
    return static_cast<Scalar<V>>(x) - V{};
  }
}

#if defined(__CUDA_ARCH__) || defined(__FMA__) || defined(__aarch64__)
#define FGAN_HAS_FMA 1
#else
#define FGAN_HAS_FMA 0
#endif

// a b + c, rounded once wherever the hardware can. The error bounds hold either way.
template <class V, class B, class C>
FGAN_INLINE V mul_add(V a, B factor, C addend) {
  const V b = splat<V>(factor), c = splat<V>(addend);
#if FGAN_HAS_FMA
  if constexpr (std::is_same_v<V, float>)
    return __builtin_fmaf(a, b, c);
  else if constexpr (std::is_same_v<V, double>)
    return __builtin_fma(a, b, c);
#if defined(__CUDACC__)
#elif defined(__aarch64__)
  else if constexpr (kIsFloat<V>)
    return vfmaq_f32(c, a, b);
  else
    return vfmaq_f64(c, a, b);
#elif defined(__AVX512F__)
  else if constexpr (kIsFloat<V>)
    return _mm512_fmadd_ps(a, b, c);
  else
    return _mm512_fmadd_pd(a, b, c);
#else
  else if constexpr (kIsFloat<V>)
    return _mm256_fmadd_ps(a, b, c);
  else
    return _mm256_fmadd_pd(a, b, c);
#endif
#else
  return a * b + c;
#endif
}

// a / b for b in [1, 4]. The GPU's own division branches to a slow path for tiny a; one
// corrected reciprocal is within 0.501 ULP and never does.
template <class V>
FGAN_INLINE V divide_by_moderate(V a, V b) {
#if defined(__CUDA_ARCH__)
  if constexpr (kIsFloat<V>) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(b));
    const float quotient = a * reciprocal;
    return mul_add(mul_add(-quotient, b, a), reciprocal, quotient);
  } else
#endif
    return a / b;
}

// The bounds keep a NaN in x.
template <class V, class Bound>
FGAN_INLINE V at_least(V x, Bound bound) {
  const V low = splat<V>(bound);
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64 && kIsFloat<V>) return _mm512_maskz_max_ps(0xffff, low, x);
  if constexpr (sizeof(V) == 64 && !kIsFloat<V>) return _mm512_maskz_max_pd(0xff, low, x);
#elif defined(__FMA__) && !defined(__CUDACC__)
  if constexpr (sizeof(V) == 32 && kIsFloat<V>) return _mm256_max_ps(low, x);
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (kIsFloat<V>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(low));
    return x;
  } else
#endif
  return low > x ? low : x;
}

template <class V, class Bound>
FGAN_INLINE V at_most(V x, Bound bound) {
  const V high = splat<V>(bound);
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64 && kIsFloat<V>) return _mm512_maskz_min_ps(0xffff, high, x);
  if constexpr (sizeof(V) == 64 && !kIsFloat<V>) return _mm512_maskz_min_pd(0xff, high, x);
#elif defined(__FMA__) && !defined(__CUDACC__)
  if constexpr (sizeof(V) == 32 && kIsFloat<V>) return _mm256_min_ps(high, x);
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (kIsFloat<V>) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(high));
    return x;
  } else
#endif
  return high < x ? high : x;
}

template <class V>
FGAN_INLINE V magnitude(V x) {
  return reinterpret<V>(bits_of(x) & ~bits_of(-V{}));
}

// x with its sign flipped wherever `sign` is negative.
template <class V>
FGAN_INLINE V times_sign(V x, V sign) {
  return reinterpret<V>(bits_of(x) ^ (bits_of(sign) & bits_of(-V{})));
}

template <class V>
FGAN_INLINE auto is_finite(V x) {
  return magnitude(x) <= Format<Scalar<V>>::kMax;
}

// x with the lower half of its mantissa cleared, so that products with short numbers are exact.
template <class V>
FGAN_INLINE V upper_half(V x) {
  constexpr int kCleared = Format<Scalar<V>>::kMantissaBits / 2 + 1;
  return reinterpret<V>(bits_of(x) >> kCleared << kCleared);
}

// Horner's rule, lowest power first.
template <class V, class... Higher>
FGAN_INLINE V polynomial(V x, Scalar<V> constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat<V>(constant);
  } else {
    return mul_add(x, polynomial(x, higher...), constant);
  }
}

}  // namespace fgan
