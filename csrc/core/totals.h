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
};

using Sum = SumOf<double>;

// Sums over part of one segment. The last two are kept for statistics only.
struct Tally {
  Sum terms, correct, logits;
};

// The order of critic_stats' fields. A plain reduction has only the first, with the loss's sign.
enum Channel { kObjective, kRealAccuracy, kFakeAccuracy, kRealLogit, kFakeLogit, kStatsChannels };

struct Results {
  void* data[kStatsChannels];  // one scalar for each channel
  Dtype dtype;                 // kFloat32 or kFloat64
  double tensors[2];           // on each side
};

template <int Channels>
struct Totals {
  Sum channel[Channels];

  FGAN_INLINE void add(const Segment& segment, const Tally& tally) {
    const double n = segment.divisor;
    // The remainder of each division is kept, so that shares which make up a whole give 1.
    const auto share = [n](const Sum& sum) FGAN_INLINE_LAMBDA {
      const double quotient = sum.hi / n;
      return Sum{quotient, (mul_add(-quotient, n, sum.hi) + sum.lo) / n};
    };
    channel[0].add(share(tally.terms));
    if constexpr (Channels > 1) {
      const bool real = segment.side == 0;
      const Sum correct = share(tally.correct), logits = share(tally.logits);
      channel[kRealAccuracy].add(real ? correct : Sum{});
      channel[kFakeAccuracy].add(real ? Sum{} : correct);
      channel[kRealLogit].add(real ? logits : Sum{});
      channel[kFakeLogit].add(real ? Sum{} : logits);
    }
  }

  FGAN_INLINE void add(const Totals& other) {
    for (int c = 0; c < Channels; ++c) channel[c].add(other.channel[c]);
  }

  FGAN_INLINE void write(const Results& results) const {
    for (int c = 0; c < Channels; ++c) {
      double x = channel[c].value();
      if (Channels > 1) x = c == kObjective ? 0 - x : x / results.tensors[(c - 1) % 2];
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

  // `shared` is the upstream constant if there is one, else 1.
  FGAN_INLINE Scaling(const Segment& segment, T shared) {
    const double quotient = double(shared) / segment.divisor;
    const Access access = segment.upstream.access;
    per_element = access == Access::kDense || access == Access::kStrided ||
                  (shared != 0 && magnitude(quotient) < double(Format<T>::kMin));
    gain = T(per_element ? 1 / segment.divisor : quotient);
  }
};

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
