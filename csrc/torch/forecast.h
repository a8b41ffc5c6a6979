// Guesses the upstream gradient of a loss from earlier calls like it. A training loop scales each
// of its losses by the same factor at every step: 1, 0.5, a GradScaler's.
//
// A guess decides only when work is done, never its result, so collisions and races are harmless.
#pragma once

#include <c10/util/hash.h>

#include <atomic>

#include "torch/arguments.h"

namespace fgan {

class Forecast {
 public:
  // Calls are alike if they have the same loss and size, and follow the same three losses. That
  // tells a generator's call from the critic's identical one, which is often scaled differently.
  static Forecast& next(const Arguments& arguments) {
    static Forecast table[1021];
    thread_local uint32_t recent;  // a byte for each loss
    const Spec& spec = arguments.spec;
    const size_t loss = c10::get_hash(spec.divergence, spec.role, spec.real_count, spec.real_label,
                                      spec.fake_label, arguments.logits.size());
    recent = recent << 8 | uint8_t(loss % 251);
    return table[c10::get_hash(recent, arguments.logits[0].numel()) % std::size(table)];
  }

  // Zero if there is no guess. Each is given once, so calls without a backward soon get none.
  double claim() { return guess_.exchange(0, kRelaxed); }

  void observe(double upstream) {
    guess_.store(last_.exchange(upstream, kRelaxed) == upstream ? upstream : 0, kRelaxed);
  }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;
  std::atomic<double> last_, guess_;
};

}  // namespace fgan
