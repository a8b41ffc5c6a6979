// The tables of the formulas that have been used, on each device. They depend on the formula's text
// alone, and are kept for good, since a CUDA graph may hold their address.
#pragma once

#include <c10/core/Device.h>

#include <array>
#include <string>
#include <vector>

#include "core/tabulated.h"

namespace fgan {

// As fgan_ops/_tabulate.py gives them.
struct FittedTables {
  std::vector<double> rows;    // those of a, and then those of b
  std::array<double, 8> ends;  // for each of the two, end_value and then end_gain
};

// Set by the Python module.
inline FittedTables (*fit_formula)(const std::string& formula) = nullptr;

// Those of a and of b. The first call for a device copies them there, and waits for it.
const std::array<Table, 2>& tables_of(std::string_view formula, c10::Device device);

}  // namespace fgan
