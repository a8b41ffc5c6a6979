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

// keep(i, compute(i)) for each vector of `count` elements padded to a multiple of kStep.
template <class T, class Compute, class Keep>
FGAN_INLINE void for_each_vector(int count, Compute compute, Keep keep) {
  const int padded = round_up(count, kStep);
  constexpr int n = kLanes<T>;
  int i = 0;
  // A polynomial is one long chain of dependent operations. Four of them side by side, which the
  // compiler interleaves, keep the pipelines full.
  for (; i + 4 * n <= padded; i += 4 * n) {
    const decltype(compute(i)) y[] = {compute(i), compute(i + n), compute(i + 2 * n),
                                      compute(i + 3 * n)};
    for (int j = 0; j < 4; ++j) keep(i + j * n, y[j]);
  }
  for (; i < padded; i += n) keep(i, compute(i));
}

// to[i] = f(from[i]...)
template <class T, class F, class... From>
FGAN_INLINE void transform(T* to, int count, F f, const From*... from) {
  for_each_vector<T>(
      count, [&](int i) FGAN_INLINE_LAMBDA { return f(load<Vector<T>>(from + i)...); },
      [&](int i, Vector<T> y) FGAN_INLINE_LAMBDA { store(to + i, y); });
}

// out = gain curve^(Order)(logits). A first derivative can come with the curve's `values`, and the
// two then share their exponentials.
template <int Order, class T>
void apply_curve(const Curve<T>& curve, const T* logits, T gain, T* out, T* values, int count) {
  using V = Vector<T>;
  Shapes::visit(curve, [&](const auto shape) FGAN_INLINE_LAMBDA {
    if (Order == 1 && values) {
      for_each_vector<T>(
          count, [&](int i) FGAN_INLINE_LAMBDA { return shape(load<V>(logits + i)); },
          [&](int i, const Jet<V>& jet) FGAN_INLINE_LAMBDA {
            store(values + i, jet.value);
            store(out + i, jet.slope * gain);
          });
    } else {
      const auto f = [&](V v) FGAN_INLINE_LAMBDA { return derivative<Order>(shape(v)) * gain; };
      transform(out, count, f, logits);
    }
  });
}

// The same for a term.
template <int Order, class T>
void apply_term(const Term<T>& term, const T* logits, T gain, T* out, T* values, int count) {
  using V = Vector<T>;
  if (term.form == Form::kSingle) {
    apply_curve<Order>(term.first, logits, gain, out, values, count);
  } else if (term.form == Form::kBlend) {
    Block<T> real, fake, fake_values;
    apply_curve<Order>(term.first, logits, T(1), real.data, values, count);
    apply_curve<Order>(term.second, logits, T(1), fake.data, values ? fake_values.data : nullptr,
                       count);
    const auto mix = [&](T* to, const T* x, const T* y, T factor) {
      transform(to, count, [&](V v, V a, V b) { return blend(v, a, b) * factor; }, logits, x, y);
    };
    mix(out, real.data, fake.data, gain);
    if (Order == 1 && values) mix(values, values, fake_values.data, 1);
  } else if constexpr (!kIsFloat<T>) {
    transform(out, count, [&](V v) { return composed<Order>(term, v) * gain; }, logits);
    if (Order == 1 && values) apply_term<0, T>(term, logits, 1, values, nullptr, count);
  }
}

// One block of a segment, with its logits and weights as dense arrays of T.
template <class T>
struct Staged {
  const Segment& segment;
  int64_t at;
  int count;
  const T* logits;
  const T* weights = nullptr;

  Staged(const Segment& of, int64_t begin, int64_t end)
      : segment(of), at(begin), count(int(end - begin < kBlock ? end - begin : kBlock)) {
    logits = stage(segment, segment.logits, at, count, copies_[0].data);
    if (segment.weight.access != Access::kAbsent) {
      weights = stage(segment, segment.weight, at, count, copies_[1].data);
    }
  }

 private:
  Block<T> copies_[2];
};

// Writes a block of the segment's output. `values` is as for apply_curve.
template <int Order, class T>
void write_block(const Term<T>& term, const Staged<T>& block, Scaling<T> scaling, T* values) {
  using V = Vector<T>;
  const Segment& segment = block.segment;
  const int count = block.count;
  Block<T> terms, upstream;
  void* out = static_cast<char*>(segment.out) + block.at * size_of(segment.out_dtype);
  const bool direct = segment.out_dtype == kDtypeOf<T> && count % kStep == 0;
  T* result = direct ? static_cast<T*>(out) : terms.data;
  if (!block.weights && !scaling.per_element) {
    apply_term<Order>(term, block.logits, scaling.gain, result, values, count);
  } else {
    const V gain = splat<V>(scaling.gain);
    apply_term<Order>(term, block.logits, T(1), terms.data, values, count);
    if (scaling.per_element) {
      const V last = block.weights ? splat<V>(1) : gain;
      transform(
          block.weights ? terms.data : result, count, [&](V y, V up) { return y * up * last; },
          terms.data, stage(segment, segment.upstream, block.at, count, upstream.data));
    }
    if (block.weights) {
      transform(
          result, count, [&](V y, V weight) { return weigh(y, weight, gain); }, terms.data,
          block.weights);
    }
  }
  if (!direct) narrow(result, out, segment.out_dtype, count);
}

template <class T>
void map(const Job<T>& job, int order, const Segment& segment, int64_t begin, int64_t end) {
  [[maybe_unused]] const FlushSubnormalResults flush;
  const auto write = order == 0   ? write_block<0, T>
                     : order == 1 ? write_block<1, T>
                                  : write_block<2, T>;
  Block<T> shared;
  const bool constant = segment.upstream.access == Access::kConstant;
  const Scaling<T> scaling(segment,
                           constant ? *stage(segment, segment.upstream, 0, 1, shared.data) : 1);
  for (int64_t at = begin; at < end; at += kBlock) {
    write(job.terms[segment.side], Staged<T>(segment, at, end), scaling, nullptr);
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
      if (!all_lanes(is_finite(lanes))) lanes = shrunk_tree(x), scale = kBlock;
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

  // Out of line, or its loads would be shared with the usual tree's and spill.
  FGAN_OUTLINE static Vector<T> shrunk_tree(const T* x) { return tree<kBlock>(x, T(1) / kBlock); }

  SumOf<Vector<double>> sum_{};
};

template <class T>
Tally sum(const Job<T>& job, bool stats, const Segment& segment, int64_t begin, int64_t end) {
  using V = Vector<T>;
  [[maybe_unused]] const FlushSubnormalResults flush;
  const Term<T>& term = job.terms[segment.side];
  const Scaling<T> scaling(segment, 1);
  Block<T> terms;
  Accumulator<T> term_sum, logit_sum;
  int64_t above = 0;
  for (int64_t at = begin; at < end; at += kBlock) {
    const Staged<T> block(segment, at, end);
    const int count = block.count;
    const T* v = block.logits;
    if (segment.out) {
      write_block<1>(term, block, scaling, terms.data);
    } else {
      apply_term<0, T>(term, v, 1, terms.data, nullptr, count);
    }
    if constexpr (!kIsFloat<T>) {
      if (segment.logits.dtype != Dtype::kFloat64) {
        transform(terms.data, count, [](V y) { return overflow_as_float(y); }, terms.data);
      }
    }
    if (block.weights) {
      transform(
          terms.data, count, [](V y, V weight) { return weigh(y, weight, splat<V>(1)); },
          terms.data, block.weights);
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
