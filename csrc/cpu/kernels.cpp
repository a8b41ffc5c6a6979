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
  const auto at = [&](int i) FGAN_INLINE_LAMBDA { return f(load<Vector<T>>(from + i)...); };
  constexpr int n = kLanes<T>;
  int i = 0;
  // A polynomial is one long chain of dependent operations. Four of them side by side, which the
  // compiler interleaves, keep the pipelines full.
  for (; i + 4 * n <= padded; i += 4 * n) {
    const Vector<T> y[] = {at(i), at(i + n), at(i + 2 * n), at(i + 3 * n)};
    for (int j = 0; j < 4; ++j) store(to + i + j * n, y[j]);
  }
  for (; i < padded; i += n) store(to + i, at(i));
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
  Block<T> logits, factors, terms;

  const bool weighted = segment.weight.access != Access::kAbsent;
  const bool constant = segment.upstream.access == Access::kConstant;
  const Scaling<T> scaling(segment,
                           constant ? *stage(segment, segment.upstream, 0, 1, factors.data) : 1);
  const V gain = splat<V>(scaling.gain);

  for (int64_t at = begin; at < end; at += kBlock) {
    const int count = block_length(at, end);
    void* out = static_cast<char*>(segment.out) + at * size_of(segment.out_dtype);
    const bool direct = segment.out_dtype == kDtypeOf<T> && count % kStep == 0;
    T* result = direct ? static_cast<T*>(out) : terms.data;
    const T* v = stage(segment, segment.logits, at, count, logits.data);
    const auto staged = [&](const Operand& operand) {
      return stage(segment, operand, at, count, factors.data);
    };
    if (!weighted && !scaling.per_element) {
      apply(term, v, scaling.gain, result, count);
    } else {
      apply(term, v, 1, terms.data, count);
      if (scaling.per_element) {
        const V last = weighted ? splat<V>(1) : gain;
        transform(
            weighted ? terms.data : result, count, [&](V y, V up) { return y * up * last; },
            terms.data, staged(segment.upstream));
      }
      if (weighted) {
        transform(
            result, count, [&](V y, V weight) { return weigh(y, weight, gain); }, terms.data,
            staged(segment.weight));
      }
    }
    if (!direct) narrow(result, out, segment.out_dtype, count);
  }
}

// Sums each block by a tree (at most 4 eps), and the blocks in compensated double.
template <class T>
class Accumulator {
 public:
  // `x` may be `spare`, which is overwritten.
  void add(const T* x, int count, T* spare) {
    if (count < kBlock) {
      memmove(spare, x, count * sizeof(T));
      memset(spare + count, 0, (kBlock - count) * sizeof(T));
      x = spare;
    }
    Vector<T> lanes = tree<kBlock>(x, 1);
    double scale = 1;
    if constexpr (kIsFloat<T>) {
      if (!all_finite(lanes)) lanes = tree<kBlock>(x, 1.f / kBlock), scale = kBlock;
    }
    T parts[kLanes<T>];
    store(parts, lanes);
    for (int first = 0; first < kLanes<T>; first += kLanes<double>) {
      Vector<double> wide;
      for (int lane = 0; lane < kLanes<double>; ++lane) wide[lane] = double(parts[first + lane]);
      sum_.add(wide * scale);
    }
  }

  Sum total() const {
    Sum total{};
    for (int lane = 0; lane < kLanes<double>; ++lane) total.add(Sum{sum_.hi[lane], sum_.lo[lane]});
    return total;
  }

 private:
  template <int Count>
  FGAN_INLINE static Vector<T> tree(const T* x, T scale) {
    if constexpr (Count > kLanes<T>) {
      return tree<Count / 2>(x, scale) + tree<Count / 2>(x + Count / 2, scale);
    } else {
      return load<Vector<T>>(x) * scale;
    }
  }

  FGAN_INLINE static bool all_finite(Vector<T> x) {
    const auto finite = is_finite(x);
    int all = -1;
    for (int lane = 0; lane < kLanes<T>; ++lane) all &= finite[lane];
    return all;
  }

  SumOf<Vector<double>> sum_{};
};

template <class T>
Tally sum(const Job<T>& job, bool stats, const Segment& segment, int64_t begin, int64_t end) {
  using V = Vector<T>;
  [[maybe_unused]] const FlushSubnormalResults flush;
  Block<T> logits, weights, terms;
  Accumulator<T> term_sum, logit_sum;
  int64_t above = 0;
  for (int64_t at = begin; at < end; at += kBlock) {
    const int count = block_length(at, end);
    const T* v = stage(segment, segment.logits, at, count, logits.data);
    apply_term<0>(job.terms[segment.side], v, T(1), terms.data, count);
    if constexpr (!kIsFloat<T>) {
      if (segment.logits.dtype != Dtype::kFloat64) {
        transform(terms.data, count, [](V y) { return overflow_as_float(y); }, terms.data);
      }
    }
    if (segment.weight.access != Access::kAbsent) {
      transform(
          terms.data, count, [](V y, V weight) { return weigh(y, weight, splat<V>(1)); },
          terms.data, stage(segment, segment.weight, at, count, weights.data));
    }
    term_sum.add(terms.data, count, terms.data);
    if (stats) {
      logit_sum.add(v, count, terms.data);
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
