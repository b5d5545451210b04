#include "reference.h"

#include <algorithm>
#include <cmath>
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

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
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

double activate(Activation activation, double negative_slope, double x) {
  if (std::isnan(x)) return x;
  switch (activation) {
    case Activation::none:
      return x;
    case Activation::relu:
      return std::max(x, 0.0);
    case Activation::relu6:
      return std::clamp(x, 0.0, 6.0);
    case Activation::leaky_relu:
      return x > 0 ? x : x * negative_slope;
    case Activation::elu:
      return x > 0 ? x : std::expm1(x);
    case Activation::gelu:
      return x * normal_cdf(x);
    case Activation::silu:
      return x * sigmoid(x);
    case Activation::hardswish:
      return x * std::clamp(x + 3, 0.0, 6.0) / 6;
    case Activation::sigmoid:
      return sigmoid(x);
    default:
      return std::tanh(x);
  }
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
      return sigmoid(s) * (1 + s * sigmoid(-s));
    case Activation::hardswish:
      return s <= -3 ? 0 : s < 3 ? s / 3 + 0.5 : 1;
    case Activation::sigmoid:
      return s * (1 - s);
    default:
      return 1 - s * s;
  }
}

}  // namespace dilconv::test
