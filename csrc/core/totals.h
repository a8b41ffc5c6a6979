// What a call computes, and how its sums are gathered.
#pragma once

#include <algorithm>
#include <span>

#include "core/segment.h"
#include "core/term.h"

namespace fgan {

// A sum that carries its own rounding error (Knuth's two-sum), so length costs no accuracy.
template <class V>
struct SumOf {
  V hi, lo;

  FGAN_INLINE void add(V x) {
    const V sum = hi + x, taken = sum - hi;
    lo += (hi - (sum - taken)) + (x - taken);
    hi = sum;
  }

  FGAN_INLINE void add(const SumOf& other) {
    add(other.hi);
    lo += other.lo;
  }

  // Once hi is infinite, lo is NaN.
  FGAN_INLINE V value() const { return is_finite(lo) ? hi + lo : hi; }

  // The remainder is kept, so that shares which make up a whole give 1.
  FGAN_INLINE SumOf over(const Divisor& divisor) const {
    const V n = divisor.exact, quotient = hi / n;
    return {quotient, (mul_add(-quotient, n, hi) + lo) / n};
  }
};

using Sum = SumOf<double>;

// Enough for a float result, in a tenth of the instructions.
struct PlainSum {
  double total;

  FGAN_INLINE void add(const PlainSum& other) { total += other.total; }
  FGAN_INLINE double value() const { return total; }
  FGAN_INLINE PlainSum over(const Divisor& divisor) const { return {total * divisor.reciprocal}; }
};

// Sums over part of one segment. The last two are kept for statistics only.
template <class S>
struct TallyOf {
  S terms, correct, logits;
};

using Tally = TallyOf<Sum>;

// The order of critic_stats' fields. A plain reduction has only the first, with the loss's sign.
enum Channel { kObjective, kRealAccuracy, kFakeAccuracy, kRealLogit, kFakeLogit, kStatsChannels };

struct Results {
  void* data[kStatsChannels];  // one scalar for each channel
  Dtype dtype;                 // kFloat32 or kFloat64
  Divisor tensors[2];          // on each side
};

template <int Channels, class S = Sum>
struct Totals {
  S channel[Channels];

  FGAN_INLINE void add(const Segment& segment, const TallyOf<S>& tally) {
    channel[0].add(tally.terms.over(segment.divisor));
    if constexpr (Channels > 1) {
      const bool real = segment.side == 0;
      const S correct = tally.correct.over(segment.divisor);
      const S logits = tally.logits.over(segment.divisor);
      channel[kRealAccuracy].add(real ? correct : S{});
      channel[kFakeAccuracy].add(real ? S{} : correct);
      channel[kRealLogit].add(real ? logits : S{});
      channel[kFakeLogit].add(real ? S{} : logits);
    }
  }

  FGAN_INLINE void add(const Totals& other) {
    for (int c = 0; c < Channels; ++c) channel[c].add(other.channel[c]);
  }

  FGAN_INLINE void write(const Results& results) const {
    for (int c = 0; c < Channels; ++c) {
      const double x = Channels == 1     ? channel[c].value()
                       : c == kObjective ? 0 - channel[c].value()
                                         : channel[c].over(results.tensors[(c - 1) % 2]).value();
      if (results.dtype == Dtype::kFloat64) {
        *static_cast<double*>(results.data[c]) = x;
      } else {
        *static_cast<float*>(results.data[c]) = float(x);
      }
    }
  }
};

// How upstream / divisor is applied to a segment: as one gain where the upstream tensor is a
// constant, unless that quotient would underflow before it met a large term.
template <class T>
struct Scaling {
  T gain;
  bool per_element;  // multiply by the upstream tensor first
};

// `shared` is the upstream constant if there is one, else 1.
template <class T>
FGAN_INLINE Scaling<T> scaling_of(const Segment& segment, T shared) {
  const T divisor = segment.divisor.as<T>(), quotient = shared / divisor;
  const Access access = segment.upstream.access;
  const bool per_element = access == Access::kDense || access == Access::kStrided ||
                           (shared != 0 && magnitude(quotient) < Format<T>::kMin);
  return {per_element ? 1 / divisor : quotient, per_element};
}

// A term of float logits overflows as a float does, even where it is computed in double.
template <class V>
FGAN_INLINE V overflow_as_float(V term) {
  return magnitude(term) > double(Format<float>::kMax) ? term * kInfinity : term;
}

// One call of a kernel, computed in T.
template <class T>
struct Job {
  Term<T> terms[2];  // by Segment::side
  T threshold;       // for statistics: logits above it are classed as real

  int cost() const { return std::max(cost_of(terms[0]), cost_of(terms[1])); }
};

}  // namespace fgan
