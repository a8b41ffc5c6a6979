// The vector loops. Compiled once for each instruction set, with FGAN_ISA naming its table.
#include "cpu/kernels.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "cpu/staging.h"

namespace fgan::cpu {
namespace {

// Saturated logits give subnormal results, which cost x86 processors up to a hundred cycles each.
// The contract lets them be zero. Subnormal inputs are still read as they are.
struct FlushSubnormalResults {
#if defined(__x86_64__)
  const unsigned saved = _mm_getcsr();
  FlushSubnormalResults() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormalResults() { _mm_setcsr(saved); }
#endif
};

template <class T>
struct alignas(kVectorBytes) Block {
  T data[kBlock];
};

// to[i] = f(from[i]...), over `count` elements padded to a multiple of kStep.
template <class T, class F, class... From>
FGAN_INLINE void transform(T* to, int count, F f, const From*... from) {
  const int padded = round_up(count, kStep);
  for (int i = 0; i < padded; i += kLanes<T>) store(to + i, f(load<Vector<T>>(from + i)...));
}

template <int Order, class T>
void apply_curve(const Curve<T>& curve, const T* logits, T gain, T* out, int count) {
  Shapes::visit(curve, [&](const auto shape) FGAN_INLINE_LAMBDA {
    const auto f = [&](Vector<T> v)
                       FGAN_INLINE_LAMBDA { return derivative<Order>(shape(v)) * gain; };
    transform(out, count, f, logits);
  });
}

template <int Order, class T>
void apply_term(const Term<T>& term, const T* logits, T gain, T* out, int count) {
  using V = Vector<T>;
  if (term.form == Form::kSingle) {
    apply_curve<Order>(term.first, logits, gain, out, count);
  } else if (term.form == Form::kBlend) {
    Block<T> real, fake;
    apply_curve<Order>(term.first, logits, T(1), real.data, count);
    apply_curve<Order>(term.second, logits, T(1), fake.data, count);
    transform(
        out, count, [&](V v, V x, V y) { return blend(v, x, y) * gain; }, logits, real.data,
        fake.data);
  } else if constexpr (!kIsFloat<T>) {
    transform(out, count, [&](V v) { return composed<Order>(term, v) * gain; }, logits);
  }
}

int block_length(int64_t at, int64_t end) {
  return int(end - at < kBlock ? end - at : kBlock);
}

template <class T>
void map(const Job<T>& job, int order, const Segment& segment, int64_t begin, int64_t end) {
  using V = Vector<T>;
  [[maybe_unused]] const FlushSubnormalResults flush;
  const Term<T>& term = job.terms[segment.side];
  const auto apply = order == 0   ? apply_term<0, T>
                     : order == 1 ? apply_term<1, T>
                                  : apply_term<2, T>;
  Block<T> logits, weights, upstreams, terms;

  const Access upstream = segment.upstream.access;
  const bool weighted = segment.weight.access != Access::kAbsent;
  const bool varies = upstream != Access::kAbsent && upstream != Access::kConstant;
  const T shared =
      upstream == Access::kConstant ? *stage(segment, segment.upstream, 0, 1, upstreams.data) : 1;
  const T gain = T(double(shared) / segment.divisor);

  for (int64_t at = begin; at < end; at += kBlock) {
    const int count = block_length(at, end);
    void* out = static_cast<char*>(segment.out) + at * size_of(segment.out_dtype);
    const bool direct = segment.out_dtype == kDtypeOf<T> && count % kStep == 0;
    T* result = direct ? static_cast<T*>(out) : terms.data;
    const T* v = stage(segment, segment.logits, at, count, logits.data);
    if (!weighted && !varies) {
      apply(term, v, gain, result, count);
    } else {
      apply(term, v, 1, terms.data, count);
      const T* w = weighted ? stage(segment, segment.weight, at, count, weights.data) : nullptr;
      const T* g = varies ? stage(segment, segment.upstream, at, count, upstreams.data) : nullptr;
      if (!varies) {
        transform(
            result, count, [&](V y, V weight) { return weigh(y, weight, splat<V>(gain)); },
            terms.data, w);
      } else if (!weighted) {
        transform(result, count, [&](V y, V up) { return y * (up * gain); }, terms.data, g);
      } else {
        transform(
            result, count, [&](V y, V weight, V up) { return weigh(y, weight, up * gain); },
            terms.data, w, g);
      }
    }
    if (!direct) narrow(result, out, segment.out_dtype, count);
  }
}

// Sums in double, where floats cannot overflow: a tree over eight vectors (1.5 eps), then
// compensated.
class Accumulator {
  using Doubles = Vector<double>;
  static constexpr int kWidth = kLanes<double>, kGroup = 8 * kWidth;

 public:
  template <class T>
  void add(const T* x, int count) {
    SumOf<Doubles> sum = sum_;
    int i = 0;
    for (; i + kGroup <= count; i += kGroup) sum.add(tree<8>(x + i));
    if (i < count) {
      T tail[kGroup] = {};
      memcpy(tail, x + i, (count - i) * sizeof(T));
      sum.add(tree<8>(tail));
    }
    sum_ = sum;
  }

  Sum total() const {
    Sum total{};
    for (int lane = 0; lane < kWidth; ++lane) total.add(Sum{sum_.hi[lane], sum_.lo[lane]});
    return total;
  }

 private:
  template <int Vectors, class T>
  FGAN_INLINE static Doubles tree(const T* x) {
    if constexpr (Vectors > 1) {
      return tree<Vectors / 2>(x) + tree<Vectors / 2>(x + Vectors / 2 * kWidth);
    } else {
      Doubles wide;
      for (int lane = 0; lane < kWidth; ++lane) wide[lane] = double(x[lane]);
      return wide;
    }
  }

  SumOf<Doubles> sum_{};
};

template <class T>
Tally sum(const Job<T>& job, bool stats, const Segment& segment, int64_t begin, int64_t end) {
  using V = Vector<T>;
  [[maybe_unused]] const FlushSubnormalResults flush;
  Block<T> logits, weights, terms;
  Accumulator term_sum, logit_sum;
  int64_t above = 0;
  for (int64_t at = begin; at < end; at += kBlock) {
    const int count = block_length(at, end);
    const T* v = stage(segment, segment.logits, at, count, logits.data);
    apply_term<0>(job.terms[segment.side], v, T(1), terms.data, count);
    if (segment.weight.access != Access::kAbsent) {
      transform(
          terms.data, count, [](V y, V weight) { return weigh(y, weight, splat<V>(1)); },
          terms.data, stage(segment, segment.weight, at, count, weights.data));
    }
    term_sum.add(terms.data, count);
    if (stats) {
      logit_sum.add(v, count);
      int in_block = 0;
      for (int i = 0; i < count; ++i) in_block += v[i] > job.threshold;
      above += in_block;
    }
  }
  if (!stats) return {term_sum.total(), {}, {}};
  const int64_t correct = segment.side == 0 ? above : end - begin - above;
  return {term_sum.total(), {double(correct), 0}, logit_sum.total()};
}

}  // namespace

#define FGAN_QUOTE(name) #name
#define FGAN_NAME(name) FGAN_QUOTE(name)
const Kernels FGAN_ISA{{map<float>, sum<float>}, {map<double>, sum<double>}, FGAN_NAME(FGAN_ISA)};

}  // namespace fgan::cpu
