// The losses by name. Bad input throws std::invalid_argument.
#pragma once

#include <span>
#include <sstream>
#include <stdexcept>
#include <string_view>

#include "core/term.h"

namespace fgan {

struct Loss {
  Function a, b;
  Function d{};                 // log p/q at the optimal critic
  Function a_of_d{}, b_of_d{};  // a and b as functions of d
  double threshold = 0;         // logits above it are classed as real
  bool non_saturating = false;  // the generator's default mode
  Function generator{};         // the non-saturating loss, where that is not -a

  // Where a label has a better form than a blend of -a and b: the loss under a number, and under a
  // tensor with its derivative of the given order by the label.
  Function (*under_number)(double label) = nullptr;
  Function (*under_tensor)(int64_t order) = nullptr;
  bool any_label = false;  // labels outside [0, 1] are allowed

  bool has_log_ratio() const { return d.shape >= 0; }
};

struct Entry {
  std::string_view name;
  Loss (*make)(double parameter);
  std::string_view aliases{};  // separated by spaces
  bool is_family = false;
};

std::span<const Entry> catalogue();

// By its own name; fgan_ops/divergences.py reads the other spellings.
Loss find_loss(std::string_view name, double parameter = 0);

// The loss of a formula, from the tables of its a and its b, which must outlive it.
Loss formula_loss(const Table* a, const Table* b);

template <class... Pieces>
[[noreturn]] void refuse(const Pieces&... pieces) {
  std::ostringstream message;
  message.precision(15);
  (message << ... << pieces);
  throw std::invalid_argument(message.str());
}

}  // namespace fgan
