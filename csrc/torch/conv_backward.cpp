#include "torch/conv_backward.h"

#include "core/validation/checks.h"
#include "torch/executor.h"

namespace dilconv::ops {
namespace {

// In the order of the schema.
enum Position {
  kGradOutput,
  kGivenInput,
  kGivenWeight,
  kSavedValue,
  kStride,
  kTransposed = kStride + 5,
  kActivation,
  kSlope,
  kWanted,
  kAbsentLayout,
};
enum Gradient { kOfInput, kOfWeight, kOfBias, kOfArgument, kGradients };

// The shape and the dim order.
std::pair<Value, Value> layout_of(const Values& arguments, Position operand) {
  const Tensor* tensor = std::get_if<Tensor>(&arguments[operand]);
  if (tensor && tensor->is_strided()) {
    const std::span<const Index> shape = tensor->shape();
    const DimOrder order = dim_order(shape, tensor->strides());
    return {std::vector(shape.begin(), shape.end()),
            std::vector<Index>(order.begin(), order.end())};
  }
  const auto& listed = std::get<std::vector<Index>>(arguments[kAbsentLayout]);
  const auto middle = listed.begin() + std::ssize(listed) / 2;
  return {std::vector(listed.begin(), middle), std::vector(middle, listed.end())};
}

// An op's arguments, up to the end of the geometry.
Values with_geometry(const Values& arguments, std::initializer_list<const Value*> tensors) {
  Values values;
  values.reserve(tensors.size() + 7);
  for (const Value* tensor : tensors) values.push_back(tensor ? *tensor : Value());
  values.insert(values.end(), &arguments[kStride], &arguments[kTransposed]);
  return values;
}

Tensor gradient_op(const Op& op, Values values, std::pair<Value, Value> layout) {
  values.push_back(std::move(layout.first));
  values.push_back(std::move(layout.second));
  return std::move(execute(op, values)[0]);
}

}  // namespace

std::vector<Tensor> conv_backward(Values arguments) {
  static const Op &conv = find_op("conv"), &input_grad = find_op("conv_input_grad"),
                  &weight_grad = find_op("conv_weight_grad"),
                  &epilogue_grad = find_op("epilogue_grad");
  const auto wants = [wanted = std::get<Index>(arguments[kWanted])](Gradient gradient) {
    return (wanted >> gradient & 1) != 0;
  };
  const bool transposed = std::get<bool>(arguments[kTransposed]);
  const bool activated = arguments[kSavedValue].index() != 0;
  Value& grad = arguments[kGradOutput];
  if (grad.index() == 0) refuse("grad_output must be a tensor, got None");
  if (wants(kOfArgument) && !activated) refuse("the argument's gradient needs an activation");

  std::vector<Tensor> gradients(kGradients);
  const auto through_epilogue = [&] {
    std::vector<Tensor> results = execute(
        epilogue_grad,
        {grad, arguments[kSavedValue], arguments[kActivation], arguments[kSlope], wants(kOfBias)});
    if (wants(kOfBias)) gradients[kOfBias] = std::move(results[1]);
    if (wants(kOfArgument)) gradients[kOfArgument] = results[0];
    if (activated) grad = std::move(results[0]);
  };
  if (activated) through_epilogue();

  // A transposed convolution's gradients are those of a forward one with the roles exchanged.
  const Value *input = &arguments[kGivenInput], *weight = &arguments[kGivenWeight];
  if (wants(kOfInput) && transposed) {
    gradients[kOfInput] = execute(conv, with_geometry(arguments, {&grad, weight, nullptr}))[0];
  } else if (wants(kOfInput)) {
    gradients[kOfInput] = gradient_op(input_grad, with_geometry(arguments, {&grad, weight}),
                                      layout_of(arguments, kGivenInput));
  }
  if (wants(kOfWeight)) {
    gradients[kOfWeight] = gradient_op(
        weight_grad,
        with_geometry(arguments, {transposed ? &grad : input, transposed ? input : &grad}),
        layout_of(arguments, kGivenWeight));
  }
  if (!activated && wants(kOfBias)) through_epilogue();

  for (Tensor& gradient : gradients) {
    if (!gradient.is_defined()) gradient = Tensor::undefined();
  }
  return gradients;
}

}  // namespace dilconv::ops
