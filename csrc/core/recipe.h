// The term that each use of a loss needs. Bad input throws std::invalid_argument.
#pragma once

#include "core/catalogue.h"

namespace fgan {

struct Label {
  double number = 0;
  bool is_tensor = false;
  int64_t order = 0;            // of the derivative by a tensor's labels
  std::string_view argument{};  // its name, for errors
};

// `role` is "critic", which alone has a label, "activation", "conjugate", "log_ratio", "minimax" or
// "non_saturating". The logits are on the scale of the `critic` loss, if one is given.
Recipe recipe_for(std::string_view role, const Loss& loss, const Loss* critic = nullptr,
                  const Label& label = {});

// Whether float arithmetic cannot hold the recipe to its error bound.
bool needs_double(const Recipe& recipe);

// A threshold rounded down to T, so that comparing a logit with it gives the exact answer.
template <class T>
T rounded_down(double threshold) {
  const T nearest = T(threshold);
  return double(nearest) > threshold ? std::nextafter(nearest, T(-kInfinity)) : nearest;
}

}  // namespace fgan
