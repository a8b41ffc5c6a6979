// Seeded arrays and losses. Every buffer has its exact size, so the address sanitizer sees any
// stray access.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <string>

#include "core/half.h"
#include "core/recipe.h"
#include "cpu/kernels.h"
#include "cuda/launch.h"
#include "emulator/cuda/platform.cuh"
#include "scalar.h"

using namespace fgan;
using Shape = std::vector<int64_t>;

inline std::mt19937 generator;
inline std::string context;

inline void expect(bool condition, const char* what) {
  emulator::require(condition, (context + ": " + what).c_str());
}

inline int below(int bound) {
  return int(generator() % bound);
}

template <class T>
T pick(std::initializer_list<T> choices) {
  return choices.begin()[below(int(choices.size()))];
}

inline int64_t elements_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

struct Array {
  Dtype dtype{};
  Shape sizes, strides;
  int64_t offset = 0;
  std::vector<char> bytes;
  bool present = false;

  Array() = default;

  // Dimensions are laid out in `order`, innermost first, with `gap` between elements.
  Array(Dtype type, const Shape& shape, const Shape& order, int gap, int first)
      : dtype(type), sizes(shape), strides(shape.size()), offset(first), present(true) {
    int64_t stride = gap, last = 0;
    for (const int64_t dim : order) {
      strides[dim] = stride;
      last += (sizes[dim] - 1) * stride;
      stride *= sizes[dim];
    }
    const int64_t count = offset + (elements_of(shape) ? last + 1 : 0);
    bytes.resize(count * size_of(dtype));
    for (int64_t i = 0; i < count; ++i) set(i, below(4) ? float(below(2001) - 1000) / 256 : 0);
  }

  void* data() { return bytes.data() + offset * size_of(dtype); }
  View view() { return {present ? data() : nullptr, dtype, sizes, strides, present}; }

  template <class Stored>
  Stored& as(int64_t i) {
    return reinterpret_cast<Stored*>(bytes.data())[i];
  }

  void set(int64_t i, float x) {
    switch (dtype) {
      case Dtype::kFloat64: as<double>(i) = x; break;
      case Dtype::kFloat32: as<float>(i) = x; break;
      case Dtype::kBfloat16: as<uint16_t>(i) = uint16_t(to_bfloat16(x)); break;
      case Dtype::kFloat16: as<uint16_t>(i) = uint16_t(to_float16(x)); break;
      case Dtype::kByte: as<uint8_t>(i) = x != 0; break;
      case Dtype::kInt32: as<int32_t>(i) = int32_t(x); break;
      case Dtype::kInt64: as<int64_t>(i) = int64_t(x);
    }
  }

  // The element that broadcasts to row-major position `index` of `shape`.
  double at(int64_t index, const Shape& shape) {
    if (!present) return 1;
    int64_t i = offset;
    for (size_t dim = shape.size(); dim-- > 0; index /= shape[dim]) {
      if (sizes[dim] > 1) i += index % shape[dim] * strides[dim];
    }
    switch (dtype) {
      case Dtype::kFloat64: return as<double>(i);
      case Dtype::kFloat32: return as<float>(i);
      case Dtype::kBfloat16: return from_bfloat16<float>(as<uint16_t>(i));
      case Dtype::kFloat16: return from_float16<float>(as<uint16_t>(i));
      case Dtype::kInt32: return as<int32_t>(i);
      case Dtype::kInt64: return double(as<int64_t>(i));
      default: return as<uint8_t>(i);
    }
  }
};

template <class T>
Dtype any_float() {
  const Dtype dtype = pick({Dtype::kFloat32, Dtype::kBfloat16, Dtype::kFloat16});
  return kIsFloat<T> || below(2) ? dtype : Dtype::kFloat64;
}

// Any rows will do to compare the kernels' look-ups with the scalar one.
inline Loss any_formula() {
  constexpr int kPieces = 8 * kReach;
  static std::vector<Row<float>> floats(4 * (kPieces + 1));
  static std::vector<Row<double>> doubles(floats.size());
  for (size_t i = 0; i < floats.size(); ++i) {
    for (int c = 0; c < kRowWidth; ++c)
      doubles[i].at[c] = floats[i].at[c] = float(std::sin(i + 0.7 * c));
  }
  static const Table table{floats.data(), doubles.data(), kPieces, {1, -1}, {1, -1}};
  return formula_loss(&table, &table);
}

// The critic's terms. Some are of another critic's logits, and `labelled` ones take tensors.
template <class T>
Job<T> any_job(bool labelled = false) {
  const auto [name, parameter] = pick<std::pair<std::string_view, double>>({{"gan", 0},
                                                                            {"gan", 0},
                                                                            {"kl", 0},
                                                                            {"js", 0},
                                                                            {"total_variation", 0},
                                                                            {"hinge", 0},
                                                                            {"least_squares", 0},
                                                                            {"wasserstein", 0},
                                                                            {"neyman", 0},
                                                                            {"jeffrey", 0},
                                                                            {"alpha", 0.5},
                                                                            {"alpha", 3},
                                                                            {"weighted_js", 0.3},
                                                                            {"f", 0}});
  const Loss loss = name == "f" ? any_formula() : find_loss(name, parameter);
  const Loss other = find_loss(pick({"kl", "hellinger", kIsFloat<T> ? "neyman" : "jeffrey"}));
  const bool is_mild = name == "gan" || name == "js" || name == "weighted_js";
  const Loss* critic = is_mild && below(2) ? &other : nullptr;
  return {{prepare<T>(recipe_for("critic", loss, critic, {pick({1., 1., 0.9}), labelled})),
           prepare<T>(recipe_for("critic", loss, critic, {pick({0., 0., 0.1})}))},
          T(loss.threshold)};
}

inline std::vector<const cpu::Kernels*> cpu_kernels() {
  std::vector<const cpu::Kernels*> tables = {&cpu::portable};
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) tables.push_back(&cpu::avx2);
  if (__builtin_cpu_supports("avx512vl")) tables.push_back(&cpu::avx512);
#endif
  return tables;
}

template <class T>
inline constexpr double kTolerance = kIsFloat<T> ? 4e-6 : 1e-14;

// How far a stored result may be from `exact`, which is `factor` times a term.
template <class T>
double allowed_error(Dtype dtype, double exact, double factor) {
  const double rounding = dtype == Dtype::kBfloat16  ? 0x1p-8
                          : dtype == Dtype::kFloat16 ? 0x1p-11
                          : dtype == Dtype::kFloat32 ? 0x1p-24
                                                     : 0;
  return (rounding + kTolerance<T>)*std::abs(exact) + kTolerance<T> * std::abs(factor) +
         (dtype == Dtype::kFloat16 ? 0x1p-25 : 0);
}

void check_pairs(int seed);
