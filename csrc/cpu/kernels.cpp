// The vector loops. Compiled once for each instruction set, with FGAN_ISA naming its table.
#include "cpu/kernels.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "cpu/accumulator.h"
#include "cpu/blocks.h"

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

// out = factor curve^(Order)(logits). A first derivative can come with the curve's `values`, and
// the two then share their exponentials.
template <int Order, class T>
void apply_curve(const Curve<T>& curve, const T* logits, const T* factor, T* out, T* values,
                 int count) {
  using V = Vector<T>;
  Shapes::visit(curve, [&]<class Shape>(const Shape shape) FGAN_INLINE_LAMBDA {
    // Eight chains gain up to a third over four, but take twice as long to compile. A cheap shape
    // only waits for memory, which the prefetcher delivers up to twice as fast a line at a time.
    constexpr int kLine = 64 / kVectorBytes;
    constexpr int kChains = kIsCheap<Shape> ? kLine : Order < 2 && !kIsRare<Shape> ? 8 : 4;
    const auto jet_at = [&](int i) FGAN_INLINE_LAMBDA { return shape(load<V>(logits + i)); };
    const auto keep = [&](int i, const Jet<V>& jet) FGAN_INLINE_LAMBDA {
      store(out + i, derivative<Order>(jet) * load<V>(factor + i));
    };
    if (Order == 1 && values) {
      for_each_vector<T, kChains>(count, jet_at, [&](int i, const Jet<V>& jet) FGAN_INLINE_LAMBDA {
        store(values + i, jet.value);
        keep(i, jet);
      });
    } else {
      for_each_vector<T, kChains>(count, jet_at, keep);
    }
  });
}

// The same for a term.
template <int Order, class T>
void apply_term(const Term<T>& term, const T* logits, const T* factor, T* out, T* values,
                int count) {
  using V = Vector<T>;
  if (term.form == Form::kSingle) {
    return apply_curve<Order>(term.first, logits, factor, out, values, count);
  }
  const T* one = ones<T>();
  const bool with_values = Order == 1 && values;
  Block<T> first, second, second_values;
  if (term.form == Form::kBlend) {
    apply_curve<Order>(term.first, logits, one, first.data, values, count);
    apply_curve<Order>(term.second, logits, one, second.data,
                       with_values ? second_values.data : nullptr, count);
    const auto mix = [](V v, V real, V fake) { return blend(v, real, fake); };
    transform(first.data, count, mix, logits, first.data, second.data);
    if (with_values) transform(values, count, mix, logits, values, second_values.data);
  } else if constexpr (!kIsFloat<T>) {
    transform(first.data, count, [&](V v) { return composed<Order>(term, v); }, logits);
    if (with_values) apply_term<0, T>(term, logits, one, values, nullptr, count);
  } else {
    return;  // Floats are never composed.
  }

  transform(out, count, [](V y, V by) { return y * by; }, first.data, factor);
}

// Walks through a tile, with each block's logits and weights as T.
template <class T>
struct Staged {
  const Segment& segment;
  int64_t at, end;
  int count = 0;
  const T* logits = nullptr;
  const T* weights = nullptr;

  Staged(const Segment& of, int64_t begin, int64_t until) : segment(of), at(begin), end(until) {}

  bool next() {
    at += count;
    if (at == end) return false;
    count = int(end - at < kBlock ? end - at : kBlock);
    logits = stage(segment, segment.logits, at, count, logits_.data);
    if (segment.weight.access != Access::kAbsent) {
      weights = weights_(segment, segment.weight, at, count);
    }
    return true;
  }

  const T* upstream() { return upstream_(segment, segment.upstream, at, count); }

  // Reads terms[i] weights[i] gain.
  auto weighed(const T* terms, T gain) const {
    return [terms, gain, weights = weights](int i) FGAN_INLINE_LAMBDA {
      return weigh(load<Vector<T>>(terms + i), load<Vector<T>>(weights + i),
                   splat<Vector<T>>(gain));
    };
  }

 private:
  Block<T> logits_;
  FactorStage<T> weights_, upstream_;
};

// A tile's Scaling, with the gain as a factor for each element of a block.
template <class T>
struct TileScaling : Scaling<T> {
  Block<T> gains;

  TileScaling(const Segment& segment, int64_t size) : Scaling<T>(segment, shared(segment)) {
    repeat(this->gain, int(std::min<int64_t>(size, kBlock)), gains.data);
  }

 private:
  static T shared(const Segment& segment) {
    Block<T> block;
    const bool constant = segment.upstream.access == Access::kConstant;
    return constant ? *stage(segment, segment.upstream, 0, 1, block.data) : 1;
  }
};

// Writes a block of the segment's output. `values` is as for apply_curve.
template <int Order, class T>
void write_block(const Term<T>& term, Staged<T>& block, const TileScaling<T>& scaling, T* values) {
  using V = Vector<T>;
  const Segment& segment = block.segment;
  const int count = block.count;
  Block<T> terms;
  void* out = static_cast<char*>(segment.out) + block.at * size_of(segment.out_dtype);
  const bool direct = segment.out_dtype == kDtypeOf<T> && count % kStep == 0;
  T* result = direct ? static_cast<T*>(out) : terms.data;
  const V gain = splat<V>(scaling.gain);
  const T* factor = scaling.per_element ? block.upstream()
                    : block.weights     ? ones<T>()
                                        : scaling.gains.data;
  if (block.weights) {
    apply_term<Order>(term, block.logits, factor, terms.data, values, count);
    fill(result, count, block.weighed(terms.data, scaling.gain));
  } else {
    apply_term<Order>(term, block.logits, factor, result, values, count);
    if (scaling.per_element && scaling.gain != 1) {
      transform(result, count, [&](V y) { return y * gain; }, result);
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
  const TileScaling<T> scaling(segment, end - begin);
  for (Staged<T> block(segment, begin, end); block.next();) {
    write(job.terms[segment.side], block, scaling, nullptr);
  }
}

template <class T>
Tally sum(const Job<T>& job, bool stats, const Segment& segment, int64_t begin, int64_t end) {
  using V = Vector<T>;
  [[maybe_unused]] const FlushSubnormalResults flush;
  const Term<T>& term = job.terms[segment.side];
  const TileScaling<T> scaling(segment, end - begin);
  Block<T> terms;
  Accumulator<T> term_sum, logit_sum;
  int64_t above = 0;
  for (Staged<T> block(segment, begin, end); block.next();) {
    const int count = block.count;
    const T* v = block.logits;
    if (segment.out) {
      write_block<1>(term, block, scaling, terms.data);
    } else {
      apply_term<0, T>(term, v, ones<T>(), terms.data, nullptr, count);
    }
    if constexpr (!kIsFloat<T>) {
      if (segment.logits.dtype != Dtype::kFloat64) {
        transform(terms.data, count, [](V y) { return overflow_as_float(y); }, terms.data);
      }
    }
    if (block.weights) {
      term_sum.add(block.weighed(terms.data, 1), count);
    } else {
      term_sum.add(Reader<T>{terms.data}, count);
    }
    if (stats) {
      logit_sum.add(Reader<T>{v}, count);
      above += count_above(v, count, job.threshold);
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
