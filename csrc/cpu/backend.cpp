// Plain loops for every pass.
#include "cpu/backend.h"

#include "cpu/targets/generic.h"

#include "cpu/simd/convert.h"

namespace dilconv::cpu {
namespace {
using namespace generic;

template <class Body>
void with_type(DType dtype, Body body) {
  if (dtype == DType::float32) body(float{});
  if (dtype == DType::float64) body(double{});
  if (dtype == DType::bfloat16) body(BFloat16{});
  if (dtype == DType::float16) body(Float16{});
  if (dtype == DType::int8) body(std::int8_t{});
}

template <class T>
double get(const void* data, Index at) {
  return load(static_cast<const T*>(data) + at, 1)[0];
}
template <class T>
void put(void* data, Index at, double value) {
  store(static_cast<T*>(data) + at, splat<RealOf<T>>(value), 1);
}

Index offset(const Strides& s, Index n, Index c, Index z, Index y, Index x) {
  return n * s.batch + s.channel_offset(c) + z * s.spatial[0] + y * s.spatial[1] + x * s.spatial[2];
}

double activate(Activation kind, double slope, double x) {
  switch (kind) {
    case Activation::none:
      return x;
    case Activation::relu:
      return x < 0 ? 0 : x;
    case Activation::relu6:
      return x < 0 ? 0 : x > 6 ? 6 : x;
    case Activation::leaky_relu:
      return x < 0 ? x * slope : x;
    case Activation::elu:
      return x < 0 ? std::expm1(x) : x;
    case Activation::gelu:
      return x * std::erfc(-x * M_SQRT1_2) / 2;
    case Activation::silu:
      return x / (1 + std::exp(-x));
    case Activation::hardswish:
      return x * std::clamp(x + 3, 0.0, 6.0) / 6;
    case Activation::sigmoid:
      return 1 / (1 + std::exp(-x));
    default:
      return std::tanh(x);
  }
}

double backward(Activation kind, double slope, double g, double s) {
  const double sigmoid = 1 / (1 + std::exp(-s));
  switch (kind) {
    case Activation::none:
      return g;
    case Activation::relu:
      return s <= 0 ? 0 : g;
    case Activation::relu6:
      return s <= 0 || s >= 6 ? 0 : g;
    case Activation::leaky_relu:
      return s > 0 ? g : g * slope;
    case Activation::elu:
      return s > 0 ? g : g * (s + 1);
    case Activation::gelu:
      return g * (std::erfc(-s * M_SQRT1_2) / 2 + s * std::exp(-s * s / 2) / std::sqrt(2 * M_PI));
    case Activation::silu:
      return g * sigmoid * (1 + s * (1 - sigmoid));
    case Activation::hardswish:
      return s <= -3 ? 0 : s >= 3 ? g : g * (s / 3 + 0.5);
    case Activation::sigmoid:
      return g * s * (1 - s);
    default:
      return g * (1 - s * s);
  }
}

template <class T>
void run_conv(const ConvProblem& p, const Buffers& b) {
  using Real = RealOf<T>;
  const Axis* a = p.axes;
  const int which = p.pass == Pass::forward      ? kOutput
                    : p.pass == Pass::input_grad ? kInput
                                                 : kWeight;
  const Index outs = p.groups * p.out_channels;
  const Index shapes[3][5] = {
      {p.batch, p.groups * p.in_channels, a[0].input, a[1].input, a[2].input},
      {outs, p.in_channels, a[0].taps, a[1].taps, a[2].taps},
      {p.batch, outs, a[0].output, a[1].output, a[2].output}};
  const Index* shape = shapes[which];
  const Strides& strides = which == kOutput ? p.output : which == kInput ? p.input : p.weight;
  std::vector<double> sums(
      offset(strides, shape[0] - 1, shape[1] - 1, shape[2] - 1, shape[3] - 1, shape[4] - 1) + 1);
  for (Index n = 0; n < p.batch; ++n)
    for (Index co = 0; co < outs; ++co)
      for (Index ci = 0; ci < p.in_channels; ++ci)
        for (Index r = 0; r < a[0].taps; ++r)
          for (Index s = 0; s < a[1].taps; ++s)
            for (Index t = 0; t < a[2].taps; ++t) {
              const Range zs = a[0].live_outputs(r), ys = a[1].live_outputs(s),
                          xs = a[2].live_outputs(t);
              const Index w = offset(p.weight, co, ci, r, s, t),
                          c = co / p.out_channels * p.in_channels + ci;
              for (Index z = zs.begin; z < zs.end; ++z)
                for (Index y = ys.begin; y < ys.end; ++y)
                  for (Index x = xs.begin; x < xs.end; ++x) {
                    const Index i = offset(p.input, n, c, a[0].source(z, r), a[1].source(y, s),
                                           a[2].source(x, t));
                    const Index o = offset(p.output, n, co, z, y, x);
                    if (which == kOutput) sums[o] += get<T>(b[kInput], i) * get<T>(b[kWeight], w);
                    if (which == kInput) sums[i] += get<T>(b[kOutput], o) * get<T>(b[kWeight], w);
                    if (which == kWeight) sums[w] += get<T>(b[kOutput], o) * get<T>(b[kInput], i);
                  }
            }
  const Epilogue& e = p.epilogue;
  for (Index n = 0; n < shape[0]; ++n)
    for (Index c = 0; c < shape[1]; ++c)
      for (Index z = 0; z < shape[2]; ++z)
        for (Index y = 0; y < shape[3]; ++y)
          for (Index x = 0; x < shape[4]; ++x) {
            const Index at = offset(strides, n, c, z, y, x);
            Real t =
                Real(sums[at]) * Real(b[kConvScale] ? get<Real>(b[kConvScale], c) : e.conv_scale);
            if (b[kSide])
              t = std::fma(Real(get<T>(b[kSide], offset(p.side, n, c, z, y, x))),
                           Real(b[kSideScale] ? get<Real>(b[kSideScale], 0) : e.side_scale), t);
            if (b[kBias]) t += Real(get<Real>(b[kBias], c));
            if (b[kPreactivation]) put<T>(b[kPreactivation], at, t);
            put<T>(b[which], at, activate(e.activation, e.negative_slope, t));
          }
}

template <class T>
void run_epilogue_grad(const EpilogueGradProblem& p, const Buffers& b) {
  for (Index c = 0; c < p.channels; ++c) {
    double sum = 0;
    for (Index n = 0; n < p.batch; ++n)
      for (Index z = 0; z < p.size[0]; ++z)
        for (Index y = 0; y < p.size[1]; ++y)
          for (Index x = 0; x < p.size[2]; ++x) {
            double g = get<T>(b[kGrad], offset(p.grad, n, c, z, y, x));
            if (p.activation != Activation::none) {
              g = backward(p.activation, p.negative_slope, g,
                           get<T>(b[kSaved], offset(p.saved, n, c, z, y, x)));
              put<T>(b[kResult], offset(p.result, n, c, z, y, x), g);
            }
            sum += g;
          }
    if (b[kBiasGrad]) put<RealOf<T>>(b[kBiasGrad], c, sum);
  }
}

}  // namespace

std::vector<Plan> plan_conv(const ConvProblem& p, const Settings&) {
  return {{"direct", "", "", 0, 0, [p](const Buffers& b, const Launch&) {
             with_type(p.dtype, [&]<class T>(T) { run_conv<T>(p, b); });
           }}};
}

std::vector<Plan> plan_epilogue_grad(const EpilogueGradProblem& p, const Settings&) {
  return {{"direct", "", "", 0, 0, [p](const Buffers& b, const Launch&) {
             with_type(p.dtype, [&]<class T>(T) { run_epilogue_grad<T>(p, b); });
           }}};
}

}  // namespace dilconv::cpu
