// The one table of functions of single elements. Convolutions' prologues and epilogues, pointwise
// steps and streams all take theirs from it, and cpu/simd/functions.h computes them.
#pragma once

#include <iterator>
#include <string_view>

namespace dilconv {

// f(x, b, c). Saved files hold these numbers, so a new function goes at the end.
enum class Function {
  // Activations that every device has.
  none,
  relu,
  relu6,
  leaky_relu,  // b is the slope
  elu,
  gelu,
  silu,
  hardswish,
  sigmoid,
  tanh,
  // Activations of the CPU.
  gelu_tanh,
  hardsigmoid,
  mish,
  softplus,
  snake,  // x + c * sin(b * x)^2
  // Of x alone.
  abs,
  square,
  sqrt,
  rsqrt,
  exp,
  expm1,
  log,
  log1p,
  sin,
  cos,
  erf,
  floor,
  round,
  sign,
  // Of x and b. Comparisons give 1 or 0.
  add,
  subtract,
  multiply,
  divide,
  maximum,
  minimum,
  power,
  atan2,
  greater,
  at_least,
  equal,
  // Of all three.
  select,  // b where x is not 0, and otherwise c
  multiply_add,
  // The gradient b on its way back through an activation, with the slope c. x is the activation's
  // value for elu, sigmoid and tanh, either for the ReLUs, and otherwise its argument.
  relu_grad,
  relu6_grad,
  leaky_relu_grad,
  elu_grad,
  gelu_grad,
  silu_grad,
  hardswish_grad,
  sigmoid_grad,
  tanh_grad,
  gelu_tanh_grad,
  hardsigmoid_grad,
  mish_grad,
  softplus_grad,
};

constexpr std::string_view kFunctionNames[] = {"none",
                                               "relu",
                                               "relu6",
                                               "leaky_relu",
                                               "elu",
                                               "gelu",
                                               "silu",
                                               "hardswish",
                                               "sigmoid",
                                               "tanh",
                                               "gelu_tanh",
                                               "hardsigmoid",
                                               "mish",
                                               "softplus",
                                               "snake",
                                               "abs",
                                               "square",
                                               "sqrt",
                                               "rsqrt",
                                               "exp",
                                               "expm1",
                                               "log",
                                               "log1p",
                                               "sin",
                                               "cos",
                                               "erf",
                                               "floor",
                                               "round",
                                               "sign",
                                               "add",
                                               "subtract",
                                               "multiply",
                                               "divide",
                                               "maximum",
                                               "minimum",
                                               "power",
                                               "atan2",
                                               "greater",
                                               "at_least",
                                               "equal",
                                               "select",
                                               "multiply_add",
                                               "relu_grad",
                                               "relu6_grad",
                                               "leaky_relu_grad",
                                               "elu_grad",
                                               "gelu_grad",
                                               "silu_grad",
                                               "hardswish_grad",
                                               "sigmoid_grad",
                                               "tanh_grad",
                                               "gelu_tanh_grad",
                                               "hardsigmoid_grad",
                                               "mish_grad",
                                               "softplus_grad"};

constexpr int kFunctions = std::size(kFunctionNames);
constexpr int kCommonActivations = static_cast<int>(Function::tanh) + 1;
constexpr int kActivations = static_cast<int>(Function::snake) + 1;
static_assert(kFunctions == static_cast<int>(Function::softplus_grad) + 1);

// One of the first kActivations.
using Activation = Function;

// Of one from relu to softplus.
constexpr Function gradient_of(Activation activation) {
  return static_cast<Function>(static_cast<int>(Function::multiply_add) +
                               static_cast<int>(activation));
}

constexpr int operand_count(Function function) {
  if (function >= Function::relu_grad) return function == Function::leaky_relu_grad ? 3 : 2;
  if (function == Function::snake || function >= Function::select) return 3;
  return function == Function::leaky_relu || function >= Function::add ? 2 : 1;
}

}  // namespace dilconv
