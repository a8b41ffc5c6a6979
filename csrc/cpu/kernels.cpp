// The vector loops. Compiled once for each instruction set, with FGAN_ISA naming its table.
#include "cpu/kernels.h"

#include "cpu/accumulator.h"
#include "cpu/pairs.h"
#include "cpu/terms.h"

namespace fgan::cpu {
namespace {

// Walks through a tile, with each block's logits, weights and labels as T.
template <class T>
struct Staged {
  const Segment& segment;
  int64_t at, end;
  int count = 0;
  const T* logits = nullptr;
  const T* weights = nullptr;
  const T* labels = nullptr;

  Staged(const Segment& of, int64_t begin, int64_t until) : segment(of), at(begin), end(until) {}

  bool next() {
    at += count;
    if (at == end) return false;
    count = int(end - at < kBlock ? end - at : kBlock);
    logits = stage(segment, segment.logits, at, count, logits_.data);
    if (segment.weight.access != Access::kAbsent) {
      weights = weights_(segment, segment.weight, at, count);
    }
    if (segment.label.access != Access::kAbsent)
      labels = labels_(segment, segment.label, at, count);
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
  FactorStage<T> weights_, labels_, upstream_;
};

// Writes a block of the segment's output. `gains` repeats the scaling's gain, and `values` is as
// for apply_term.
template <int Order, class T>
void write_block(const Term<T>& term, Staged<T>& block, Scaling<T> scaling, const T* gains,
                 T* values) {
  using V = Vector<T>;
  const Segment& segment = block.segment;
  const int count = block.count;
  Block<T> terms;
  void* out = static_cast<char*>(segment.out) + block.at * size_of(segment.out_dtype);
  const bool direct = segment.out_dtype == kDtypeOf<T> && count % kStep == 0;
  T* result = direct ? static_cast<T*>(out) : terms.data;
  const V gain = splat<V>(scaling.gain);
  const T* factor = scaling.per_element ? block.upstream() : block.weights ? ones<T>() : gains;
  if (block.weights) {
    apply_term<Order>(term, {block.logits, block.labels, count}, factor, terms.data, values);
    fill(result, count, block.weighed(terms.data, scaling.gain));
  } else {
    apply_term<Order>(term, {block.logits, block.labels, count}, factor, result, values);
    if (scaling.per_element && scaling.gain != 1) {
      transform(result, count, [&](V y) { return y * gain; }, result);
    }
  }
  if (!direct) narrow(result, out, segment.out_dtype, count);
}

template <class T>
void map(const Job<T>& job, int order, const Segment& segment, int64_t begin, int64_t end) {
  [[maybe_unused]] const FlushSubnormalResults flush(!job.terms[segment.side].is_composed());
  const auto write = order == 0   ? write_block<0, T>
                     : order == 1 ? write_block<1, T>
                                  : write_block<2, T>;
  Block<T> gains;
  const bool constant = segment.upstream.access == Access::kConstant;
  const auto scaling =
      scaling_of(segment, constant ? *stage(segment, segment.upstream, 0, 1, gains.data) : T(1));
  repeat(scaling.gain, int(std::min<int64_t>(end - begin, kBlock)), gains.data);
  for (Staged<T> block(segment, begin, end); block.next();) {
    write(job.terms[segment.side], block, scaling, gains.data, nullptr);
  }
}

template <class T>
Tally sum(const Job<T>& job, bool stats, const Segment& segment, int64_t begin, int64_t end) {
  using V = Vector<T>;
  [[maybe_unused]] const FlushSubnormalResults flush(!job.terms[segment.side].is_composed());
  const Term<T>& term = job.terms[segment.side];
  Block<T> terms;
  Accumulator<T> term_sum, logit_sum;
  int64_t above = 0;
  for (Staged<T> block(segment, begin, end); block.next();) {
    const int count = block.count;
    const T* v = block.logits;
    if (segment.out) {
      write_block<1>(term, block, {1, false}, ones<T>(), terms.data);
    } else {
      apply_term<0, T>(term, {v, block.labels, count}, ones<T>(), terms.data);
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
const Kernels FGAN_ISA{{map<float>, sum<float>, pairs<float>},
                       {map<double>, sum<double>, pairs<double>},
                       FGAN_NAME(FGAN_ISA)};

}  // namespace fgan::cpu
