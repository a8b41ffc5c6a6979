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
  static Forecast& of(const Arguments& arguments) {
    static Forecast table[251];
    const Spec& spec = arguments.spec;
    const size_t key =
        c10::get_hash(spec.divergence, spec.role, spec.real_count, spec.real_label, spec.fake_label,
                      arguments.logits.size(), arguments.logits[0].numel());
    return table[key % std::size(table)];
  }

  // Zero if there is no guess. Each is given once, so calls without a backward soon get none.
  double take() { return next_.exchange(0, kRelaxed); }

  void observe(double upstream) {
    next_.store(last_.exchange(upstream, kRelaxed) == upstream ? upstream : 0, kRelaxed);
  }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;
  std::atomic<double> last_, next_;
};

}  // namespace fgan
