// probe scalar|vector float32|float64 NAME PARAMETER ROLE
// Reads raw logits from standard input; writes their values, then slopes, then curvatures.
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "core/recipe.h"
#include "cpu/kernels.h"
#include "scalar.h"

using namespace fgan;

template <class T>
void probe(bool scalar, const Recipe& recipe) {
  std::vector<T> logits;
  for (T v; std::fread(&v, sizeof(T), 1, stdin) == 1;) logits.push_back(v);
  std::vector<T> out(logits.size());
  const Job<T> job{{prepare<T>(recipe)}, 0};
  const int64_t size[] = {int64_t(logits.size())}, stride[] = {1};
  Segment segment{};
  arrange(segment, stride, {logits.data(), kDtypeOf<T>, size, stride, true}, {}, {});
  segment.out = out.data(), segment.out_dtype = kDtypeOf<T>, segment.divisor = 1;
  for (int order = 0; order <= kMaxOrder; ++order) {
    if (scalar) {
      for (size_t i = 0; i < out.size(); ++i) out[i] = scalar_term(job.terms[0], order, logits[i]);
    } else {
      static_cast<const cpu::KernelsOf<T>&>(cpu::portable).map(job, order, segment, 0, size[0]);
    }
    std::fwrite(out.data(), sizeof(T), out.size(), stdout);
  }
}

int main(int count, char** words) {
  if (count != 6) return 2;
  const std::string_view form = words[1], dtype = words[2];
  const Recipe recipe = recipe_for(words[5], find_loss(words[3], std::atof(words[4])));
  (dtype == "float32" ? probe<float> : probe<double>)(form == "scalar", recipe);
}
