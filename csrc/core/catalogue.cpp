#include "core/catalogue.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numbers>
#include <stdexcept>
#include <string>

namespace fgan {
namespace {

template <class... Pieces>
[[noreturn]] void refuse(const Pieces&... pieces) {
  std::string message;
  (message.append(pieces), ...);
  throw std::invalid_argument(message);
}

std::string text(double x) {
  char digits[32];
  return {digits, std::to_chars(digits, digits + sizeof(digits), x).ptr};
}

// Just enough algebra for the table below to read as mathematics.
template <template <class> class Shape>
constexpr bool is(const Formula& f) {
  return f.shape == Shapes::index<Shape>();
}

constexpr Formula operator*(double factor, Formula f) {
  f.scale *= factor;
  if (is<Linear>(f) || is<Softplus>(f)) f.offset *= factor;
  return f;
}

constexpr Formula operator+(Formula f, double offset) {
  f.offset += offset;
  return f;
}

constexpr Formula operator-(Formula f) {
  return -1 * f;
}
constexpr Formula operator-(Formula f, double offset) {
  return f + -offset;
}
constexpr Formula operator/(Formula f, double divisor) {
  return 1 / divisor * f;
}

constexpr Formula v{.shape = Shapes::index<Linear>()};

// `argument` is a multiple of v.
template <template <class> class Shape>
constexpr Formula of(Formula argument, double parameter = 0) {
  return {.shape = Shapes::index<Shape>(), .rate = argument.scale, .parameter = parameter};
}

constexpr Formula parabola(double first_root, double second_root) {
  return of<Parabola>(v, second_root) + first_root;
}

constexpr Formula log_mixture(Formula argument, double weight, double complement) {
  return of<LogMixture>(argument, weight) + complement;
}

// For a loss whose log ratio is `slope` times the logit.
Loss with_linear_ratio(Formula a, Formula b, double slope) {
  Loss loss{.a = a, .b = b, .d = slope * v, .a_of_d = a, .b_of_d = b};
  loss.a_of_d.rate /= slope;
  loss.b_of_d.rate /= slope;
  return loss;
}

// The logit at which softplus(-v) = x.
double inverse_softplus(double x) {
  return -x - std::log(-std::expm1(-x));
}

Loss kl(double) {
  return {.a = v,
          .b = of<Exp>(v) / std::numbers::e,
          .d = v - 1,
          .a_of_d = v + 1,
          .b_of_d = of<Exp>(v),
          .threshold = 1};
}

Loss reverse_kl(double) {
  return with_linear_ratio(-of<Exp>(-v), v - 1, 1);
}

Loss pearson(double) {
  return {.a = v,
          .b = parabola(0, -4) / 4,
          .d = of<Log1p>(v / 2),
          .a_of_d = 2 * of<Expm1>(v),
          .b_of_d = of<Expm1>(2 * v)};
}

Loss neyman(double) {
  return with_linear_ratio(-of<Expm1>(-v), -2 * of<Expm1>(-v / 2), 0.5);
}

Loss hellinger(double) {
  return with_linear_ratio(-of<Expm1>(-v), of<Expm1>(v), 2);
}

Loss jeffrey(double) {
  return {.a = v,
          .b = of<JeffreyConjugate>(v),
          .d = of<JeffreyLogRatio>(v),
          .a_of_d = -of<Expm1PlusLinear>(-v),
          .b_of_d = of<Expm1PlusLinear>(v)};
}

Loss js(double) {
  return with_linear_ratio(-of<CentredSoftplus>(-v), of<CentredSoftplus>(v), 1);
}

Loss gan(double) {
  Loss loss = with_linear_ratio(-of<Softplus>(-v), of<Softplus>(v), 1);
  loss.non_saturating = true;
  return loss;
}

Loss total_variation(double) {
  return {.a = of<Tanh>(v) / 2, .b = of<Tanh>(v) / 2};
}

Loss weighted_js(double w) {
  if (!(w > 0 && w < 1))
    refuse("weighted_js needs a weight strictly between 0 and 1, got ", text(w));
  const double ceiling = -w * std::log(w);
  return {.a = -of<Softplus>(-v) + ceiling,
          .b = (1 - w) * of<WeightedJsConjugate>(v, w),
          .d = of<WeightedJsLogRatio>(v, w),
          .a_of_d = -w * log_mixture(-v, 1 - w, w),
          .b_of_d = (1 - w) * log_mixture(v, w, 1 - w),
          .threshold = inverse_softplus(ceiling)};
}

Loss alpha(double k) {
  if (!std::isfinite(k) || k == 0 || k == 1) {
    refuse("alpha needs a finite order other than 0 (use reverse_kl) and 1 (use kl), got ",
           text(k));
  }
  const bool above = k > 1;
  return {.a = above ? v : -of<Softplus>(-v) + 1 / (1 - k),
          .b = above ? of<AlphaAboveConjugate>(v, k) : of<AlphaBelowConjugate>(v, k),
          .d = above ? of<Log1p>((k - 1) * v) / (k - 1) : of<AlphaBelowLogRatio>(v, k),
          .a_of_d = of<Expm1>((k - 1) * v) / (k - 1),
          .b_of_d = of<Expm1>(k * v) / k,
          .threshold = above ? 0 : inverse_softplus(1 / (1 - k))};
}

Loss least_squares(double) {
  return {.a = -parabola(1, 1),
          .b = parabola(0, 0),
          .threshold = 0.5,
          .non_saturating = true,
          .labelled = [](double y) { return parabola(y, y); },
          .any_label = true};
}

Loss hinge(double) {
  return {.a = -of<Hinge>(-v), .b = of<Hinge>(v), .non_saturating = true, .generator = -v};
}

Loss wasserstein(double) {
  return {
      .a = v, .b = v, .non_saturating = true, .labelled = [](double y) { return (1 - 2 * y) * v; }};
}

struct Entry {
  std::string_view name;
  Loss (*make)(double parameter);
  std::string_view alias{};
  bool is_family = false;
};

constexpr Entry kCatalogue[] = {
    {"kl", kl},
    {"reverse_kl", reverse_kl, "rkl"},
    {"pearson", pearson},
    {"neyman", neyman},
    {"hellinger", hellinger, "squared_hellinger"},
    {"jeffrey", jeffrey, "jeffreys"},
    {"js", js, "jensen_shannon"},
    {"gan", gan, "vanilla"},
    {"total_variation", total_variation, "tv"},
    {"least_squares", least_squares, "lsgan"},
    {"hinge", hinge},
    {"wasserstein", wasserstein, "wgan"},
    {"weighted_js", weighted_js, "", true},
    {"alpha", alpha, "", true},
};

bool spells(std::string_view given, std::string_view name) {
  return !name.empty() && std::ranges::equal(given, name, {}, [](char c) {
    return c == '-' || c == ' ' ? '_' : c >= 'A' && c <= 'Z' ? char(c - 'A' + 'a') : c;
  });
}

std::string_view trimmed(std::string_view s) {
  while (s.starts_with(' ')) s.remove_prefix(1);
  while (s.ends_with(' ')) s.remove_suffix(1);
  return s;
}

Recipe single(Formula f) {
  return {Form::kSingle, f, {}};
}

const Loss& with_log_ratio(const Loss& loss, std::string_view argument) {
  if (!loss.has_log_ratio()) {
    refuse(argument, " '", loss.name,
           "' has no log ratio; use an f-divergence other than total_variation");
  }
  return loss;
}

}  // namespace

std::vector<std::string_view> plain_names() {
  std::vector<std::string_view> names;
  for (const Entry& entry : kCatalogue) {
    if (!entry.is_family) names.push_back(entry.name);
  }
  return names;
}

Loss find_loss(std::string_view spelling, std::string_view argument) {
  const size_t colon = spelling.find(':');
  const bool has_parameter = colon != std::string_view::npos;
  const std::string_view name = trimmed(spelling.substr(0, colon));
  for (const Entry& entry : kCatalogue) {
    if (entry.is_family != has_parameter) continue;
    if (!spells(name, entry.name) && !spells(name, entry.alias)) continue;
    double parameter = 0;
    if (has_parameter) {
      std::string_view number = trimmed(spelling.substr(colon + 1));
      if (number.starts_with('+')) number.remove_prefix(1);
      const char* end = number.data() + number.size();
      const auto parsed = std::from_chars(number.data(), end, parameter);
      if (parsed.ec != std::errc{} || parsed.ptr != end) {
        refuse(argument, " '", spelling, "' needs a number after the colon, as in '", entry.name,
               ":0.5'");
      }
    }
    Loss loss = entry.make(parameter);
    loss.name = entry.name;
    loss.is_family = entry.is_family;
    loss.parameter = parameter;
    return loss;
  }
  std::string accepted;
  for (const Entry& entry : kCatalogue) {
    accepted.append(accepted.empty() ? "" : ", ").append(entry.name);
    if (entry.is_family) accepted.append(":<number>");
  }
  refuse("unknown ", argument, " '", spelling, "'; expected one of ", accepted);
}

Recipe critic_recipe(const Loss& loss, double label, std::string_view argument) {
  if (loss.any_label ? !std::isfinite(label) : !(label >= 0 && label <= 1)) {
    refuse(argument, " must be ", loss.any_label ? "finite" : "in [0, 1]", " for '", loss.name,
           "', got ", text(label));
  }
  if (label == 1) return single(-loss.a);
  if (label == 0) return single(loss.b);
  if (loss.labelled) return single(loss.labelled(label));
  return {Form::kBlend, -label * loss.a, (1 - label) * loss.b};
}

Recipe role_recipe(const Loss& loss, std::string_view role, std::string_view critic) {
  if (role == "activation") return single(loss.a);
  if (role == "conjugate") return single(loss.b);
  if (role == "log_ratio") return single(with_log_ratio(loss, "divergence").d);
  if (role != "generator" && role != "minimax" && role != "non_saturating") {
    refuse("unknown role '", role, "'");
  }
  const bool non_saturating = role == "generator" ? loss.non_saturating : role == "non_saturating";
  const Formula own = !non_saturating             ? -loss.b
                      : loss.generator.shape >= 0 ? loss.generator
                                                  : -loss.a;
  if (critic.empty()) return single(own);

  const Loss trained = with_log_ratio(find_loss(critic, "critic_divergence"), "critic_divergence");
  with_log_ratio(loss, "divergence");
  if (trained.name == loss.name && trained.parameter == loss.parameter) return single(own);
  Formula outer = -(non_saturating ? loss.a_of_d : loss.b_of_d);
  // A multiple of v folds into the outer shape, unless it would lift flushed slopes back to normal.
  const bool folds = is<Linear>(trained.d) && trained.d.offset == 0 && trained.d.scale <= 1;
  if (!folds) return {Form::kComposed, outer, trained.d};
  outer.rate *= trained.d.scale;
  return single(outer);
}

bool needs_double(const Recipe& recipe) {
  const auto extreme = [](double x) {
    return x != 0 && !(std::abs(x) >= 0x1p-16 && std::abs(x) <= 0x1p16);
  };
  const auto has_extreme = [&](const Formula& f) {
    return extreme(f.scale) || extreme(f.rate) || extreme(f.parameter) || extreme(f.parameter - 1);
  };
  return recipe.form == Form::kComposed || has_extreme(recipe.first) || has_extreme(recipe.second);
}

}  // namespace fgan
