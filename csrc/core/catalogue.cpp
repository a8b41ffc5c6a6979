#include "core/catalogue.h"

#include <cmath>
#include <numbers>

#include "core/algebra.h"

namespace fgan {
namespace {

// For a loss whose log ratio is `slope` times the logit.
Loss with_linear_ratio(const Function& a, const Function& b, double slope) {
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
          .d = of<Log1pOverRate>(v / 2) / 2,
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
  loss.under_number = [](double y) -> Function {
    return weighted(of<SmoothedCrossEntropy>(v), y, 1 - y);
  };
  loss.under_tensor = [](int64_t order) -> Function {
    return order == 0 ? Function(of<CrossEntropy>(v)) : (order == 1 ? -1 : 0) * v;
  };
  return loss;
}

Loss total_variation(double) {
  return {.a = of<Tanh>(v) / 2, .b = of<Tanh>(v) / 2};
}

Loss weighted_js(double w) {
  // The second derivative reaches 1 / w^2.
  if (!(w >= 1e-100 && w < 1)) {
    refuse("weighted_js needs a weight strictly between 0 and 1, and of at least 1e-100, got ", w);
  }
  const double ceiling = -w * std::log(w);
  return {.a = -of<Softplus>(-v) + ceiling,
          .b = (1 - w) * weighted(of<WeightedJsConjugate>(v), w, 1 - w),
          .d = weighted(of<WeightedJsLogRatio>(v), w, 1 - w),
          .a_of_d = -w * weighted(of<LogMixture>(-v), 1 - w, w),
          .b_of_d = (1 - w) * weighted(of<LogMixture>(v), w, 1 - w),
          .threshold = inverse_softplus(ceiling)};
}

Loss alpha(double k) {
  if (!std::isfinite(k)) refuse("alpha needs a finite order, got ", k);
  // expm1(rate v) / rate, or its limit where 1 / rate would come close to overflow.
  const auto growth = [](double rate) -> Function {
    return std::abs(rate) < 0x1p-1000 ? Function(v) : of<Expm1>(rate * v) / rate;
  };
  Loss loss = with_linear_ratio(growth(k - 1), growth(k), 1);
  if (k > 1) {
    loss.a = v;
    loss.b = of<AlphaConjugate>(v);
    loss.b.order = k;
    loss.d = of<Log1pOverRate>((k - 1) * v);
  }
  return loss;
}

Loss least_squares(double) {
  return {.a = -parabola(1, 1),
          .b = parabola(0, 0),
          .threshold = 0.5,
          .non_saturating = true,
          .under_number = [](double y) -> Function { return parabola(y, y); },
          .under_tensor = [](int64_t order) -> Function {
            if (order == 0) return of<SquaredError>(v);
            if (order == 1) return -2 * labelled_line(0, 1);
            return 0 * v + (order == 2 ? 2 : 0);
          },
          .any_label = true};
}

Loss hinge(double) {
  return {.a = -of<Hinge>(-v), .b = of<Hinge>(v), .non_saturating = true, .generator = -v};
}

Loss wasserstein(double) {
  return {.a = v,
          .b = v,
          .non_saturating = true,
          .under_number = [](double y) -> Function { return (1 - 2 * y) * v; },
          .under_tensor = [](int64_t order) -> Function {
            return order == 0 ? Function(labelled_line(-2, 0)) : (order == 1 ? -2 : 0) * v;
          }};
}

constexpr Entry kCatalogue[] = {
    {"kl", kl},
    {"reverse_kl", reverse_kl, "rkl"},
    {"pearson", pearson},
    {"neyman", neyman},
    {"hellinger", hellinger, "squared_hellinger"},
    {"jeffrey", jeffrey, "jeffreys"},
    {"js", js, "jensen_shannon"},
    {"gan", gan, "vanilla wgan_softplus"},
    {"total_variation", total_variation, "tv"},
    {"least_squares", least_squares, "lsgan"},
    {"hinge", hinge},
    {"wasserstein", wasserstein, "wgan wgangp"},
    {"weighted_js", weighted_js, "", true},
    {"alpha", alpha, "", true},
};

}  // namespace

std::span<const Entry> catalogue() {
  return kCatalogue;
}

Loss find_loss(std::string_view name, double parameter) {
  for (const Entry& entry : kCatalogue) {
    if (entry.name == name) return entry.make(parameter);
  }
  refuse("unknown divergence '", name, "'");
}

Loss formula_loss(const Table* a, const Table* b) {
  Loss loss = with_linear_ratio(of<Tabulated>(v), of<Tabulated>(v), 1);
  loss.a.table = loss.a_of_d.table = a;
  loss.b.table = loss.b_of_d.table = b;
  return loss;
}

}  // namespace fgan
