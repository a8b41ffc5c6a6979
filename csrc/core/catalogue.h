// The losses by name, and the terms that each use of a loss needs. Bad input throws
// std::invalid_argument.
#pragma once

#include <cmath>
#include <string_view>
#include <vector>

#include "core/term.h"

namespace fgan {

struct Loss {
  Formula a, b;
  Formula d{};                            // log p/q at the optimal critic
  Formula a_of_d{}, b_of_d{};             // a and b as functions of d
  double threshold = 0;                   // logits above it are classed as real
  bool non_saturating = false;            // the generator's default mode
  Formula generator{};                    // the non-saturating loss, where that is not -a
  Formula (*labelled)(double) = nullptr;  // the loss under a label, where that is not a blend
  bool any_label = false;                 // labels outside [0, 1] are allowed

  std::string_view name{};
  bool is_family = false;
  double parameter = 0;

  bool has_log_ratio() const { return d.shape >= 0; }
};

// The names that take no parameter.
std::vector<std::string_view> plain_names();

// `spelling` is a name, an alias or "family:parameter"; `argument` names it in errors.
Loss find_loss(std::string_view spelling, std::string_view argument = "divergence");

// The critic's loss on logits with the given label.
Recipe critic_recipe(const Loss& loss, double label, std::string_view argument);

// `role` is "activation", "conjugate", "log_ratio", or for a generator "minimax",
// "non_saturating" or "generator" (the default mode). `critic` may be empty.
Recipe role_recipe(const Loss& loss, std::string_view role, std::string_view critic);

// A threshold rounded down to T, so that comparing a logit with it gives the exact answer.
template <class T>
T rounded_down(double threshold) {
  const T nearest = T(threshold);
  return double(nearest) > threshold ? std::nextafter(nearest, T(-kInfinity)) : nearest;
}

// Whether float arithmetic cannot hold the recipe to its error bound.
bool needs_double(const Recipe& recipe);

}  // namespace fgan
