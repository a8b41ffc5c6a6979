// Moves blocks between tensors of any dtype and layout and dense arrays of the arithmetic type.
// Compiled once for each instruction set, hence the unnamed namespace.
#pragma once

#include "core/half.h"
#include "core/segment.h"

namespace fgan::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Vector = typename VectorOf<T, kLanes<T>>::Type;

// Elements in a block. A few blocks fit in the first-level cache, so passes over them cost little.
constexpr int kBlock = 512;
// Blocks are padded to this many elements: one vector of floats, or two of doubles.
constexpr int kStep = kLanes<float>;
template <class T>
using Step = typename VectorOf<T, kStep>::Type;

constexpr int round_up(int count, int step) {
  return (count + step - 1) / step * step;
}

template <class V, class T>
FGAN_INLINE V load(const T* from) {
  V x;
  memcpy(&x, from, sizeof(V));
  return x;
}

template <class V, class T>
FGAN_INLINE void store(T* to, V x) {
  memcpy(to, &x, sizeof(V));
}

using Floats = Vector<float>;

// Whether a comparison of floats held in every lane.
template <class Mask>
FGAN_INLINE bool all_lanes(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(mask)) == 0xffff;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask)) == 0xff;
#else
  return mask[0] & mask[1] & mask[2] & mask[3];
#endif
}

FGAN_INLINE Bits<Floats> load_words(const uint16_t* from) {
#if defined(__AVX512F__)
  return Bits<Floats>(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)));
#elif defined(__AVX2__)
  return Bits<Floats>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
#else
  return __builtin_convertvector(load<Step<uint16_t>>(from), Bits<Floats>);
#endif
}

FGAN_INLINE void store_words(uint16_t* to, Bits<Floats> words) {
  store(to, __builtin_convertvector(words, Step<uint16_t>));
}

FGAN_INLINE Floats load_float16(const uint16_t* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  return from_float16<Floats>(load_words(from));
#endif
}

FGAN_INLINE void store_float16(uint16_t* to, Floats x) {
#if defined(__AVX512F__)
  store(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  store_words(to, to_float16(x));
#endif
}

// Plain loops where the compiler's own vectorisation is as good.
template <class From, class To>
void convert(const From* __restrict from, To* __restrict to, int count) {
  for (int i = 0; i < count; ++i) to[i] = To(from[i]);
}

// `count` is a multiple of kStep.
template <class T>
void widen(const void* from, Dtype dtype, T* to, int count) {
  const auto halves = [&](auto decode) {
    for (int i = 0; i < count; i += kStep) {
      const Floats x = decode(static_cast<const uint16_t*>(from) + i);
      if constexpr (kIsFloat<T>) {
        store(to + i, x);
      } else {
        for (int lane = 0; lane < kStep; ++lane) to[i + lane] = T(x[lane]);
      }
    }
  };
  switch (dtype) {
    case Dtype::kFloat64: return convert(static_cast<const double*>(from), to, count);
    case Dtype::kFloat32: return convert(static_cast<const float*>(from), to, count);
    case Dtype::kByte: return convert(static_cast<const uint8_t*>(from), to, count);
    case Dtype::kInt32: return convert(static_cast<const int32_t*>(from), to, count);
    case Dtype::kInt64: return convert(static_cast<const int64_t*>(from), to, count);
    case Dtype::kFloat16: return halves([](const uint16_t* p) { return load_float16(p); });
    case Dtype::kBfloat16:
      return halves([](const uint16_t* p) { return from_bfloat16<Floats>(load_words(p)); });
  }
}

// `from` is padded to a multiple of kStep; exactly `count` elements are written.
template <class T>
void narrow(const T* from, void* to, Dtype dtype, int count) {
  const auto halves = [&](auto encode) {
    const auto floats = [&](int i) {
      Step<T> x;  // not through load(): it may be wider than a register
      memcpy(&x, from + i, sizeof(x));
      return __builtin_convertvector(x, Floats);
    };
    uint16_t* words = static_cast<uint16_t*>(to);
    int i = 0;
    for (; i + kStep <= count; i += kStep) encode(words + i, floats(i));
    if (i < count) {
      uint16_t tail[kStep];
      encode(tail, floats(i));
      memcpy(words + i, tail, (count - i) * sizeof(uint16_t));
    }
  };
  switch (dtype) {
    case Dtype::kFloat64: return convert(from, static_cast<double*>(to), count);
    case Dtype::kFloat32: return convert(from, static_cast<float*>(to), count);
    case Dtype::kFloat16: return halves([](uint16_t* p, Floats x) { store_float16(p, x); });
    default: return halves([](uint16_t* p, Floats x) { store_words(p, to_bfloat16(x)); });
  }
}

template <class Stored>
FGAN_INLINE void copy_run(const Stored* __restrict from, int64_t stride, Stored* __restrict to,
                          int count) {
  const auto copy = [&](int64_t step) FGAN_INLINE_LAMBDA {
    for (int i = 0; i < count; ++i) to[i] = from[i * step];
  };
  // Strides that the compiler can turn into vector moves get a loop of their own.
  stride == 0 ? copy(0) : stride == 1 ? copy(1) : stride == 2 ? copy(2) : copy(stride);
}

// Copies `count` elements from `begin` on, and pads them with zeros to a multiple of kStep.
template <class Stored>
void gather(const Segment& segment, const Operand& operand, int64_t begin, int count, void* block) {
  const Stored* data = static_cast<const Stored*>(operand.data);
  Stored* to = static_cast<Stored*>(block);
  memset(to + round_up(count, kStep) - kStep, 0, kStep * sizeof(Stored));
  for (int done = 0; done < count;) {
    const Position position = locate(segment, operand, begin + done);
    int64_t offset = position.offset, run = position.run;
    // Rows along the second dimension follow each other without another division.
    int64_t rows = segment.rank > 1 && operand.access != Access::kDense
                       ? segment.sizes[1] - (begin + done) / segment.sizes[0] % segment.sizes[1]
                       : 1;
    while (true) {
      const int length = int(run < count - done ? run : count - done);
      copy_run(data + offset, operand.strides[0], to + done, length);
      done += length;
      if (done == count || --rows == 0) break;
      offset += operand.strides[1] - (segment.sizes[0] - run) * operand.strides[0];
      run = segment.sizes[0];
    }
  }
}

// Elements [begin, begin + count) of an operand as T, readable up to a multiple of kStep: in
// place where they already are so, and otherwise in `block`.
template <class T>
const T* stage(const Segment& segment, const Operand& operand, int64_t begin, int count, T* block) {
  const bool converts = operand.dtype != kDtypeOf<T>;
  const void* stored;
  alignas(kVectorBytes) unsigned char gathered[kBlock * sizeof(double)];
  if (operand.access == Access::kDense && count % kStep == 0) {
    stored = static_cast<const char*>(operand.data) + begin * size_of(operand.dtype);
    if (!converts) return static_cast<const T*>(stored);
  } else {
    void* to = converts ? static_cast<void*>(gathered) : block;
    switch (operand.dtype) {
      case Dtype::kFloat64: gather<double>(segment, operand, begin, count, to); break;
      case Dtype::kFloat32: gather<float>(segment, operand, begin, count, to); break;
      case Dtype::kByte: gather<uint8_t>(segment, operand, begin, count, to); break;
      case Dtype::kInt32: gather<int32_t>(segment, operand, begin, count, to); break;
      case Dtype::kInt64: gather<int64_t>(segment, operand, begin, count, to); break;
      default: gather<uint16_t>(segment, operand, begin, count, to);
    }
    stored = to;
  }
  if (converts) widen(stored, operand.dtype, block, round_up(count, kStep));
  return block;
}

}  // namespace
}  // namespace fgan::cpu
