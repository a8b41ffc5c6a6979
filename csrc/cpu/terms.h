// A term, applied to one block.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "core/term.h"
#include "cpu/blocks.h"

namespace fgan::cpu {
namespace {

// Saturated logits give subnormal results, which cost x86 processors up to a hundred cycles each.
// The contract lets them be zero. Subnormal inputs are still read as they are.
struct FlushSubnormalResults {
#if defined(__x86_64__)
  const unsigned saved = _mm_getcsr();
  explicit FlushSubnormalResults(bool on) { _mm_setcsr(on ? saved | _MM_FLUSH_ZERO_ON : saved); }
  ~FlushSubnormalResults() { _mm_setcsr(saved); }
#else
  explicit FlushSubnormalResults(bool) {}
#endif
};

template <class T>
struct Logits {
  const T* data;
  const T* labels;  // null unless the term takes them
  int count;
};

// out = factor curve^(Order)(logits). A first derivative can come with the curve's `values`, and
// the two then share their exponentials.
template <int Order, class T>
void apply_curve(const Curve<T>& curve, const Logits<T> logits, const T* factor, T* out,
                 T* values) {
  using V = Vector<T>;
  Shapes::visit(curve, [&]<class Shape>(const Shape shape) FGAN_INLINE_LAMBDA {
    // Eight chains gain up to a third over four, but take twice as long to compile. A cheap shape
    // only waits for memory, which the prefetcher delivers up to twice as fast a line at a time.
    constexpr int kLine = 64 / kVectorBytes;
    constexpr int kChains = kIsCheap<Shape> ? kLine : Order < 2 && !kIsRare<Shape> ? 8 : 4;
    const auto jet_at = [&](int i) FGAN_INLINE_LAMBDA {
      return evaluate(shape, load<V>(logits.data + i),
                      [&]() FGAN_INLINE_LAMBDA { return load<V>(logits.labels + i); });
    };
    const auto keep = [&](int i, const Jet<V>& jet) FGAN_INLINE_LAMBDA {
      store(out + i, derivative<Order>(jet) * load<V>(factor + i));
    };
    if (Order == 1 && values) {
      for_each_vector<T, kChains>(logits.count, jet_at,
                                  [&](int i, const Jet<V>& jet) FGAN_INLINE_LAMBDA {
                                    store(values + i, jet.value);
                                    keep(i, jet);
                                  });
    } else {
      for_each_vector<T, kChains>(logits.count, jet_at, keep);
    }
  });
}

template <int Order>
void apply_composed(const Term<double>& term, int part, const Logits<double>& logits,
                    const double* factor, double* out) {
  using V = Vector<double>;
  for (int i = 0; i < round_up(logits.count, kStep); i += kLanes<double>) {
    const V y = composed<Order>(term.parts[part], term.ratio, load<V>(logits.data + i));
    store(out + i, y * load<V>(factor + i));
  }
}

// The same for one part of a term.
template <int Order, class T>
void apply_part(const Term<T>& term, int part, const Logits<T>& logits, const T* factor, T* out,
                T* values = nullptr) {
  if constexpr (!kIsFloat<T>) {
    if (term.is_composed()) {
      if (values) apply_composed<0>(term, part, logits, ones<T>(), values);
      return apply_composed<Order>(term, part, logits, factor, out);
    }
  }
  apply_curve<Order>(term.parts[part], logits, factor, out, values);
}

// out = a part's share under each label.
template <int Order, class T>
void apply_share(const Term<T>& term, int part, const Logits<T>& logits, T* out) {
  using V = Vector<T>;
  apply_part<Order>(term, part, logits, ones<T>(), out);
  Block<T> shrunk;
  const bool overflows = !all_finite(out, logits.count);
  if (overflows) apply_part<Order>(term, 2 + part, logits, ones<T>(), shrunk.data);
  const auto share = [part](V label, V y, V small) FGAN_INLINE_LAMBDA {
    const auto finite = is_finite(y);
    return share_of(part, label, finite ? y : small, finite ? splat<V>(1) : splat<V>(kShrink<T>));
  };
  transform(out, logits.count, share, logits.labels, out, overflows ? shrunk.data : out);
}

// And for a whole term. `out` may not be the logits.
template <int Order, class T>
void apply_term(const Term<T>& term, Logits<T> logits, const T* factor, T* out,
                T* values = nullptr) {
  using V = Vector<T>;
  const int count = logits.count;
  Block<T> shifted;
  if (const T shift = term.shift; shift != 0) {
    transform(shifted.data, count, [shift](V v) { return v + shift; }, logits.data);
    logits.data = shifted.data;
  }
  if (term.form == Form::kSingle) return apply_part<Order>(term, 0, logits, factor, out, values);

  Block<T> parts[2], their_values[2];
  for (int part = 0; part < 2; ++part) {
    T* const its_values = values ? their_values[part].data : nullptr;
    if (term.form == Form::kBlend) {
      apply_part<Order>(term, part, logits, ones<T>(), parts[part].data, its_values);
    } else {
      apply_share<Order>(term, part, logits, parts[part].data);
      if (values) apply_share<0>(term, part, logits, its_values);
    }
  }
  const auto mix = [&](T* to, const Block<T>* from, const T* by) {
    transform(
        to, count, [](V v, V real, V fake, V gain) { return blend(v, real, fake) * gain; },
        logits.data, from[0].data, from[1].data, by);
  };
  mix(out, parts, factor);
  if (values) mix(values, their_values, ones<T>());
}

}  // namespace
}  // namespace fgan::cpu
