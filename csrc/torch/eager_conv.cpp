#include "torch/eager_conv.h"

#include <charconv>

#include "core/validation/checks.h"
#include "torch/executor.h"

namespace dilconv::ops {
namespace {

using List = std::vector<Index>;

// Positions in conv_backward's schema, and among its results.
enum { kGradOutput, kGivenInput, kGivenWeight, kSavedValue, kGeometry, kWanted, kAbsentLayout };
enum { kActivation = kAbsentLayout + 1, kSlope };
enum Gradient { kOfInput, kOfWeight, kOfBias, kOfArgument, kGradients };

// Appends stride, padding, dilation, groups and padding_rule. Returns the output padding, if any.
List append_geometry(const std::string& geometry, Values& values) {
  const std::size_t rule_length = std::min(geometry.find(' '), geometry.size());
  const char *at = geometry.data() + rule_length, *const end = geometry.data() + geometry.size();
  const auto next = [&] {
    Index number = 0;
    const auto parsed = std::from_chars(at == end ? end : at + 1, end, number);
    if (parsed.ec != std::errc{}) refuse("geometry is not well formed: ", quoted(geometry));
    at = parsed.ptr;
    return number;
  };
  const auto list = [&](Index count) {
    List numbers(count);
    for (Index& number : numbers) number = next();
    return numbers;
  };
  const Index groups = next(), rank = std::clamp<Index>(next(), 0, kAxes);
  for (const Index count : {rank, 2 * rank, rank}) values.emplace_back(list(count));
  values.emplace_back(groups);
  values.emplace_back(geometry.substr(0, rule_length));
  return list(at == end ? 0 : rank);
}

// Appends the shape and the dim order.
void append_layout(const Value& operand, const Value& absent_layout, Values& values) {
  const Tensor* tensor = std::get_if<Tensor>(&operand);
  if (tensor && tensor->is_strided()) {
    const std::span<const Index> shape = tensor->shape();
    const DimOrder order = dim_order(shape, tensor->strides());
    values.emplace_back(List(shape.begin(), shape.end()));
    values.emplace_back(List(order.begin(), order.end()));
    return;
  }
  const List* listed = std::get_if<List>(&absent_layout);
  if (!listed) refuse("absent_layout is needed for an operand that is not a strided tensor");
  const auto middle = listed->begin() + std::ssize(*listed) / 2;
  values.emplace_back(List(listed->begin(), middle));
  values.emplace_back(List(middle, listed->end()));
}

}  // namespace

std::vector<Tensor> conv_forward(Values arguments) {
  static const Op &conv = find_op("conv"), &conv_transpose = find_op("conv_transpose");
  const std::string geometry = std::get<std::string>(std::move(arguments.back()));
  arguments.pop_back();
  arguments.reserve(conv_transpose.signature.parameters.size());
  List output_padding = append_geometry(geometry, arguments);
  if (output_padding.empty()) return execute(conv, arguments);
  arguments.emplace_back(std::move(output_padding));
  return execute(conv_transpose, arguments);
}

std::vector<Tensor> conv_backward(Values arguments) {
  static const Op &conv = find_op("conv"), &input_grad = find_op("conv_input_grad"),
                  &weight_grad = find_op("conv_weight_grad"),
                  &epilogue_grad = find_op("epilogue_grad");
  const auto wants = [wanted = std::get<Index>(arguments[kWanted])](Gradient gradient) {
    return (wanted >> gradient & 1) != 0;
  };
  const bool activated = arguments[kSavedValue].index() != 0;
  Value &grad = arguments[kGradOutput], &input = arguments[kGivenInput],
        &weight = arguments[kGivenWeight];
  if (wants(kOfArgument) && !activated) refuse("the argument's gradient needs an activation");
  // The arguments of either gradient op, up to the end of the geometry.
  Values values(2);
  values.reserve(input_grad.signature.parameters.size());
  const bool transposed =
      !append_geometry(std::get<std::string>(arguments[kGeometry]), values).empty();
  const std::size_t common = values.size();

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
  if (wants(kOfInput)) {
    values[0] = grad;
    values[1] = weight;
    if (transposed) {
      Values unbiased = values;
      unbiased.emplace(unbiased.begin() + 2);
      gradients[kOfInput] = std::move(execute(conv, unbiased)[0]);
    } else {
      append_layout(input, arguments[kAbsentLayout], values);
      gradients[kOfInput] = std::move(execute(input_grad, values)[0]);
    }
  }
  if (wants(kOfWeight)) {
    values.resize(common);
    values[0] = transposed ? grad : input;
    values[1] = transposed ? input : grad;
    append_layout(weight, arguments[kAbsentLayout], values);
    gradients[kOfWeight] = std::move(execute(weight_grad, values)[0]);
  }
  if (!activated && wants(kOfBias)) through_epilogue();

  for (Tensor& gradient : gradients) {
    if (!gradient.is_defined()) gradient = Tensor::undefined();
  }
  return gradients;
}

}  // namespace dilconv::ops
