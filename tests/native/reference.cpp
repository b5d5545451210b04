#include "reference.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numbers>

namespace dilconv::test {
namespace {

// Row-major positions that meet in one product.
struct Meeting {
  Index input, tap, output;
};

std::vector<Meeting> spatial_meetings(const ConvProblem& problem) {
  std::vector<Meeting> meetings = {{0, 0, 0}};
  for (const Axis& axis : problem.axes) {
    std::vector<Meeting> longer;
    for (const Meeting& outer : meetings) {
      for (Index o = 0; o < axis.output; ++o) {
        for (Index t = 0; t < axis.taps; ++t) {
          const Index i = o * axis.stride + t * axis.dilation - axis.pad;
          if (i < 0 || i >= axis.input) continue;
          longer.push_back({outer.input * axis.input + i, outer.tap * axis.taps + t,
                            outer.output * axis.output + o});
        }
      }
    }
    meetings = std::move(longer);
  }
  return meetings;
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double normal_cdf(double x) { return std::erfc(-x / std::sqrt(2.0)) / 2; }

}  // namespace

Sums convolve(const ConvProblem& p, const Values& input, const Values& weight,
              const Values& output) {
  const bool forward = p.pass == Pass::forward, input_grad = p.pass == Pass::input_grad;
  Sums sums{Values((forward ? output : input_grad ? input : weight).size())};
  const std::vector<Meeting> meetings = spatial_meetings(p);
  for (Index n = 0; n < p.batch; ++n) {
    for (Index k = 0; k < p.groups * p.out_channels; ++k) {
      for (Index c = 0; c < p.in_channels; ++c) {
        const Index x0 =
            ((n * p.groups + k / p.out_channels) * p.in_channels + c) * p.input_cells();
        const Index w0 = (k * p.in_channels + c) * p.taps();
        const Index y0 = (n * p.groups * p.out_channels + k) * p.output_cells();
        for (const Meeting& at : meetings) {
          const Index x = x0 + at.input, w = w0 + at.tap, y = y0 + at.output;
          const double term =
              forward ? input[x] * weight[w] : output[y] * (input_grad ? weight[w] : input[x]);
          sums.values[forward ? y : input_grad ? x : w] += term;
          if (!std::isnan(term)) sums.norm += term * term;
        }
      }
    }
  }
  sums.norm = std::sqrt(sums.norm);
  return sums;
}

double evaluate(Function function, double x, double b, double c) {
  using enum Function;
  using std::numbers::pi;
  const auto slope = [x](Function of) {
    return (evaluate(of, x + 1e-5, 0, 0) - evaluate(of, x - 1e-5, 0, 0)) / 2e-5;
  };
  // clang-format off
  switch (function) {
    case none: return x;
    case relu: return x < 0 ? 0 : x;
    case relu6: return std::clamp(x, 0.0, 6.0);
    case leaky_relu: return x < 0 ? x * b : x;
    case elu: return x < 0 ? std::expm1(x) : x;
    case gelu: return x * normal_cdf(x);
    case silu: return x * logistic(x);
    case hardswish: return x * std::clamp(x + 3, 0.0, 6.0) / 6;
    case sigmoid: return logistic(x);
    case tanh: return std::tanh(x);
    case gelu_tanh: return x / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x)));
    case hardsigmoid: return std::clamp(x + 3, 0.0, 6.0) / 6;
    case mish: return x * std::tanh(evaluate(softplus, x, 0, 0));
    case softplus: return std::max(x, 0.0) + std::log1p(std::exp(-std::fabs(x)));
    case snake: return x + c * std::pow(std::sin(b * x), 2);
    case abs: return std::fabs(x);
    case square: return x * x;
    case sqrt: return std::sqrt(x);
    case rsqrt: return 1 / std::sqrt(x);
    case exp: return std::exp(x);
    case expm1: return std::expm1(x);
    case log: return std::log(x);
    case log1p: return std::log1p(x);
    case sin: return std::sin(x);
    case cos: return std::cos(x);
    case erf: return std::erf(x);
    case floor: return std::floor(x);
    case round: return std::nearbyint(x);
    case sign: return (x > 0) - (x < 0);
    case add: return x + b;
    case subtract: return x - b;
    case multiply: return x * b;
    case divide: return x / b;
    case maximum: return std::isnan(b) ? b : std::max(x, b);
    case minimum: return std::isnan(b) ? b : std::min(x, b);
    case power: return std::pow(x, b);
    case atan2: return std::atan2(x, b);
    case greater: return x > b;
    case at_least: return x >= b;
    case equal: return x == b;
    case select: return x != 0 ? b : c;
    case multiply_add: return x * b + c;
    case relu_grad: return x > 0 ? b : 0;
    case relu6_grad: return x > 0 && x < 6 ? b : 0;
    case leaky_relu_grad: return x > 0 ? b : b * c;
    case elu_grad: return x > 0 ? b : b * (x + 1);
    case gelu_grad: return b * slope(gelu);
    case silu_grad: return b * slope(silu);
    case hardswish_grad: return std::fabs(x) == 3 ? b * (x > 0) : b * slope(hardswish);
    case sigmoid_grad: return b * x * (1 - x);
    case tanh_grad: return b * (1 - x * x);
    case gelu_tanh_grad: return b * slope(gelu_tanh);
    case hardsigmoid_grad: return std::fabs(x) < 3 ? b / 6 : 0;
    case mish_grad: return b * slope(mish);
    case softplus_grad: return b * slope(softplus);
  }
  // clang-format on
  std::abort();
}

Values moments_of(const Values& values, Index batch, Index channels, Index groups,
                  bool per_sample) {
  const Index sets = (per_sample ? batch : 1) * groups;
  const Index run = values.size() / (batch * channels) * (channels / groups);
  const double count = 1.0 * values.size() / sets;
  Values moments(2 * sets);
  for (std::size_t i = 0; i < values.size(); ++i) moments[i / run % sets] += values[i] / count;
  for (std::size_t i = 0; i < values.size(); ++i) {
    moments[sets + i / run % sets] += std::pow(values[i] - moments[i / run % sets], 2) / count;
  }
  return moments;
}

bool saves_argument(Activation activation) {
  return activation == Activation::gelu || activation == Activation::silu ||
         activation == Activation::hardswish;
}

double derivative(Activation activation, double negative_slope, double s) {
  switch (activation) {
    case Activation::none:
      return 1;
    case Activation::relu:
      return s > 0;
    case Activation::relu6:
      return s > 0 && s < 6;
    case Activation::leaky_relu:
      return s > 0 ? 1 : negative_slope;
    case Activation::elu:
      return s > 0 ? 1 : s + 1;
    case Activation::gelu:
      return normal_cdf(s) + s * std::exp(-s * s / 2) / std::sqrt(2 * std::numbers::pi);
    case Activation::silu:
      return logistic(s) * (1 + s * logistic(-s));
    case Activation::hardswish:
      return s <= -3 ? 0 : s < 3 ? s / 3 + 0.5 : 1;
    case Activation::sigmoid:
      return s * (1 - s);
    default:
      return 1 - s * s;
  }
}

}  // namespace dilconv::test
