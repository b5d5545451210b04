// Every plan for the epilogue's gradient, against the plain-loop reference.
#pragma once

#include "checker.h"
#include "operands.h"
#include "reference.h"

namespace dilconv::test {

inline void run_epilogue_grad_case(unsigned seed) {
  Random random(seed);
  EpilogueGradProblem p;
  p.dtype = draw_float_type(random);
  p.activation = static_cast<Activation>(random.between(0, kCommonActivations - 1));
  p.negative_slope = 0.25;
  p.batch = random.between(1, 3);
  p.channels = random.pick({1, 3, 8, 16, 17, 33, 64, 300});
  p.size[2] = random.between(1, 8000 / p.channels);
  for (int a = random.between(0, 1); a < 2 && random.one_in(2); ++a) {
    p.size[a] = random.between(2, 5);
    p.size[2] = ceil_div(p.size[2], p.size[a]);
  }
  const Shape shape{p.batch, p.channels, p.size[0], p.size[1], p.size[2]};
  const Format format = random.pick({Format::channels_first, Format::channels_last});
  Tensor grad(p.dtype, shape, draw_format(format, false, random), random), saved, result, bias_grad;
  grad.fill([&]() -> double { return random.between(-3, 3); });
  if (p.activation != Activation::none) {
    saved = Tensor(p.dtype, shape, draw_format(format, false, random), random);
    saved.fill([&] {
      // Multiples of a quarter, which hit the kinks at 0 and 6 but not those of hardswish.
      const double x = random.between(-28, 28) / 4.0;
      if (saves_argument(p.activation)) return x + 0.125;
      return activate(p.activation, p.negative_slope, x);
    });
    result = Tensor(p.dtype, shape, draw_format(format, true, random), random);
  }
  if (!result || !random.one_in(3)) bias_grad = make_vector(p.dtype, p.channels, random);
  p.grad = grad.strides();
  p.saved = saved.strides();
  p.result = result.strides();

  Values expected = grad.values(), sums(p.channels);
  const Values saved_values = saved.values();
  const double least_norm = norm_of(expected);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (saved) expected[i] *= derivative(p.activation, p.negative_slope, saved_values[i]);
    sums[i / (p.size[0] * p.size[1] * p.size[2]) % p.channels] += expected[i];
  }
  std::string text = std::string("epilogue_grad ") + name_of(p.dtype) +
                     " activation=" + std::to_string(static_cast<int>(p.activation)) + " shape";
  for (Index size : shape) text += " " + std::to_string(size);
  text += "\n  strides: grad " + grad.describe() + "; saved " + saved.describe() + "; result " +
          result.describe() + "\n  ";
  for (const Configuration& configuration : configurations(seed)) {
    const auto check = [&](const Plan& plan) {
      result.poison();
      bias_grad.poison();
      execute(plan, {grad.memory(), saved.memory(), result.memory(), bias_grad.memory()});
      const double limit = p.activation <= Activation::leaky_relu ? 0 : error_limit(p.dtype, plan);
      if (result) compare("result", result, expected, p.dtype, limit, least_norm);
      if (bias_grad) compare("bias_grad", bias_grad, sums, scalar_type(p.dtype), limit, least_norm);
    };
    for_each_accepting("epilogue_grad", text + configuration.name,
                       backend::plan_epilogue_grad(p, configuration.settings), check);
  }
}

}  // namespace dilconv::test
