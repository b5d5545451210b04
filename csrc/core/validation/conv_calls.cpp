#include "core/validation/conv_calls.h"

#include <algorithm>

#include "core/validation/checks.h"
#include "core/validation/conv_pass.h"

namespace dilconv {
namespace {

constexpr Index kMostInt8Terms = ((Index{1} << 31) - 1) / (128 * 128);

struct Named {
  std::string name;
  const TensorInfo* tensor;  // may be null, which passes every check

  Named(const Arguments& arguments, const std::string& argument, const std::string& shown = "")
      : name(shown.empty() ? argument : shown), tensor(arguments.optional<TensorInfo>(argument)) {}
  const TensorInfo* operator->() const { return tensor; }
};

// It must be on `first`'s device and have one of `dtypes`, by default `first`'s.
void require_like(const Named& other, const Named& first, Names dtypes = {},
                  bool any_device = false) {
  if (!other.tensor) return;
  if (dtypes.empty()) dtypes = {first->dtype};
  dtypes.erase(std::unique(dtypes.begin(), dtypes.end()), dtypes.end());
  if (!contains(dtypes, other->dtype)) {
    refuse(other.name, " has dtype ", other->dtype, ", but must be ", joined(dtypes, " or "),
           " for ", first.name, " of dtype ", first->dtype);
  }
  if (other->device != first->device && !any_device) {
    refuse(other.name, " is on device ", other->device, ", but must be on ", first->device,
           " like ", first.name);
  }
}

void require_shape(const Named& given, const std::vector<Sizes>& shapes) {
  if (!given.tensor || std::ranges::find(shapes, given->shape) != shapes.end()) return;
  Names allowed;
  for (const Sizes& shape : shapes) allowed.push_back(text(shape));
  refuse(given.name, " must have shape ", joined(allowed, " or "), ", got ", given->shape);
}

// One value per channel or, if `or_single`, one for all.
void require_per_channel(const Named& values, const Named& input, const Size& channels,
                         bool or_single = false) {
  const Names floats =
      input->dtype == "int8" ? Names{"float32"} : Names{input->dtype, accumulator(input->dtype)};
  const bool host_number = or_single && values.tensor && values->device == "cpu" && !values->ndim();
  require_like(values, input, floats, host_number);
  std::vector<Sizes> shapes(or_single);
  shapes.push_back({channels});
  require_shape(values, shapes);
}

// One of the first `count` in the table.
Activation parse_activation(const Arguments& arguments, const std::string& argument,
                            int count = kCommonActivations) {
  const auto& name = arguments.get<std::string>(argument);
  const Names known(kFunctionNames, kFunctionNames + count);
  const auto found = std::ranges::find(known, name);
  if (found == known.end()) {
    refuse(argument, " must be one of ", joined(known, ", "), ", in lower case, got ",
           quoted(name));
  }
  return static_cast<Activation>(found - known.begin());
}

// Of the ops that rewritten graphs hold.
void add_prologue(const Arguments& arguments, ConvPass& call) {
  const Named input(arguments, "input"), scale(arguments, "input_scale");
  const Named shift(arguments, "input_shift"), centre(arguments, "input_centre");
  const Named slopes(arguments, "input_slopes"), gains(arguments, "input_gains");
  if (!contains(kFloatNames, input->dtype)) refuse("input must be of floats, got ", input->dtype);
  if (!scale.tensor != !shift.tensor || (centre.tensor && !scale.tensor)) {
    refuse("input_scale and input_shift must be given together, and input_centre needs both");
  }
  call.prologue = {scale.tensor != nullptr,
                   parse_activation(arguments, "input_activation", kActivations),
                   arguments.get<double>("input_slope"), scale.tensor && scale->ndim() == 2};
  for (const Named& values : {scale, shift, centre}) {
    require_like(values, input, {input->dtype, accumulator(input->dtype)});
    require_shape(values, {call.prologue.per_sample ? Sizes{input->shape[0], input->shape[1]}
                                                    : Sizes{input->shape[1]}});
  }
  for (const Named& values : {slopes, gains}) require_per_channel(values, input, input->shape[1]);
  if (call.prologue.activation == Activation::snake && !(slopes.tensor && gains.tensor)) {
    refuse("the activation 'snake' needs input_slopes and input_gains");
  }
  call.sources.insert({{kInputScale, "input_scale"},
                       {kInputShift, "input_shift"},
                       {kInputCentre, "input_centre"},
                       {kInputSlopes, "input_slopes"},
                       {kInputGains, "input_gains"}});
}

DimOrder parse_order(const Arguments& arguments, std::size_t ndim) {
  const auto& given = arguments.get<Sizes>("dim_order");
  const DimOrder axes = memory_order(ndim, false);
  if (!std::ranges::is_permutation(given, Sizes(axes.begin(), axes.end()))) {
    refuse("dim_order must list each of ", static_cast<Index>(ndim), " axes once, got ", given);
  }
  const std::vector<Index> order = values(given);
  return {order.begin(), order.end()};
}

// In 1D only the weight decides.
DimOrder activation_order(const TensorInfo& input, const TensorInfo& weight) {
  const std::size_t ndim = weight.ndim();
  return memory_order(ndim, is_channels_last(weight) || (ndim > 3 && is_channels_last(input)));
}

// A forward or transposed convolution of `input`, whose shape is `shape` once unpacked.
ConvPass convolution(const Arguments& arguments, const ConvGeometry& geometry, const Sizes& shape) {
  const Named input(arguments, "input"), weight(arguments, "weight");
  const Sizes made = geometry.output_shape(shape, weight->shape);
  require_like(weight, input);
  const bool transposed = geometry.transposed;
  return {transposed ? Pass::input_grad : Pass::forward,
          geometry,
          transposed ? made : shape,
          weight->shape,
          transposed ? shape : made,
          {input->dtype, made, {}},
          {{transposed ? kOutput : kInput, "input"}, {kWeight, "weight"}, {kBias, "bias"}}};
}

Size bias_size(const ConvPass& call) {
  return call.geometry.transposed ? call.input[1] : call.weight[0];
}

Description described(const ConvPass& call, const Arguments& arguments) {
  require_below_limit("the result's element count", {product(call.result.shape)});
  return {{call.result}, [call, &arguments] { return call.work(arguments); }};
}

Description describe_gradient(const Arguments& arguments, Pass pass, const Sizes& input,
                              const Sizes& weight, std::map<ConvBuffer, std::string> sources) {
  const ConvGeometry geometry(arguments);
  const Named grad(arguments, "grad_output");
  const Sizes output = geometry.output_shape(input, weight);
  require_shape(grad, {output});
  const Result result{grad->dtype, pass == Pass::input_grad ? input : weight,
                      parse_order(arguments, output.size())};
  ConvPass call{pass, geometry, input, weight, output, result, std::move(sources)};
  if (arguments.contains("input_activation")) add_prologue(arguments, call);
  return described(call, arguments);
}

void check_int8(const ConvPass& call) {
  const Activation activation = call.epilogue.activation;
  if (activation != Activation::none && activation != Activation::relu) {
    refuse("activation must be 'relu' or None for int8, got ",
           quoted(std::string(kFunctionNames[static_cast<int>(activation)])));
  }
  if (call.keeps_preactivation)
    refuse("int8 has no gradients, so keep_preactivation must be false");
  const Size terms = product(drop(call.weight, 1));
  if (terms > kMostInt8Terms) {
    refuse("weight ", call.weight, " sums ", terms,
           " int8 products per output, which could overflow int32: the most is ", kMostInt8Terms);
  }
}

// [N, C/4, ..., 4] as [N, C, ...].
Sizes unpacked_shape(const TensorInfo& input, const TensorInfo& weight) {
  Sizes shape = input.shape;
  if (input.dtype != "int8") refuse("vect_c needs int8, got input of dtype ", input.dtype);
  if (shape.size() != weight.ndim() + 1 || shape.size() < 4 || shape.back() != 4) {
    refuse("a VECT_C input must have shape [N, C/4, ..., 4], got ", shape);
  }
  if (weight.shape[0] / 4 * 4 != weight.shape[0]) {
    refuse("VECT_C output channels must be a multiple of 4, got ", weight.shape[0]);
  }
  shape.pop_back();
  shape[1] = shape[1] * 4;
  return shape;
}

// Sufficient, and met by every slice of a dense tensor.
void require_no_overlap(const Named& out) {
  if (std::ranges::any_of(concatenated(out->shape, out->strides), &Size::symbol)) return;
  if (has_zero(out->shape)) return;
  DimOrder inner_first = memory_order(out->ndim(), false);
  std::ranges::sort(inner_first, {}, [&](int axis) { return out->strides[axis].value(); });
  Size extent = 1;
  for (const int axis : inner_first) {
    if (out->shape[axis] > 1 && out->strides[axis] < extent) {
      refuse("out must not overlap itself, got shape ", out->shape, " and strides ", out->strides);
    }
    extent = extent + (out->shape[axis] - 1) * out->strides[axis];
  }
}

}  // namespace

Description describe_conv(const Arguments& arguments) {
  const Named input(arguments, "input"), bias(arguments, "bias");
  ConvPass call = convolution(arguments, ConvGeometry(arguments), input->shape);
  require_like(bias, input);
  require_shape(bias, {{bias_size(call)}});
  call.result.order = activation_order(*input.tensor, arguments.get<TensorInfo>("weight"));
  return described(call, arguments);
}

Description describe_conv_input_grad(const Arguments& arguments) {
  const Named weight(arguments, "weight");
  require_like(weight, Named(arguments, "grad_output"));
  return describe_gradient(arguments, Pass::input_grad, arguments.get<Sizes>("input_size"),
                           weight->shape, {{kWeight, "weight"}, {kOutput, "grad_output"}});
}

Description describe_conv_weight_grad(const Arguments& arguments) {
  const Named input(arguments, "input");
  require_like(Named(arguments, "grad_output"), input);
  return describe_gradient(arguments, Pass::weight_grad, input->shape,
                           arguments.get<Sizes>("weight_size"),
                           {{kInput, "input"}, {kOutput, "grad_output"}});
}

Description describe_conv_bias_activation(const Arguments& arguments) {
  const ConvGeometry geometry(arguments);
  const Named input(arguments, "input"), side(arguments, "side_input");
  const Named side_scale(arguments, "side_scale_tensor", "side_scale");
  const auto& weight = arguments.get<TensorInfo>("weight");
  const bool vect_c = arguments.get<bool>("vect_c");
  ConvPass call = convolution(arguments, geometry,
                              vect_c ? unpacked_shape(*input.tensor, weight) : input->shape);
  call.vect_c = vect_c;
  call.keeps_preactivation = arguments.get<bool>("keep_preactivation");
  call.epilogue = {parse_activation(arguments, "activation"),
                   arguments.get<double>("negative_slope"), arguments.get<double>("conv_scale"),
                   arguments.get<double>("side_scale")};
  if (input->dtype == "int8") {
    check_int8(call);
  } else if (!contains(kFloatNames, input->dtype)) {
    refuse("input must have a float dtype or int8, got ", input->dtype);
  }
  require_like(side, input);
  require_per_channel(Named(arguments, "bias"), input, weight.shape[0]);
  require_per_channel(Named(arguments, "conv_scale_tensor", "conv_scale"), input, weight.shape[0],
                      true);
  require_shape(side_scale, {{}});
  require_per_channel(side_scale, input, 1, true);
  call.sources.insert({{kConvScale, "conv_scale_tensor"}, {kSideScale, "side_scale_tensor"}});
  if (side_scale.tensor || call.epilogue.side_scale != 0) call.sources[kSide] = "side_input";

  Result& result = call.result;
  if (vect_c) {
    result.shape[1] = result.shape[1] / 4;
    result.shape.push_back(4);
  }
  result.order =
      vect_c ? memory_order(input->ndim(), false) : activation_order(*input.tensor, weight);
  require_shape(side, {result.shape});
  Description description = described(call, arguments);
  description.results.push_back(call.keeps_preactivation ? result : Result{result.dtype, {0}, {0}});
  return description;
}

Description describe_conv_chain(const Arguments& arguments) {
  const Named input(arguments, "input"), side(arguments, "side_input"), out(arguments, "out");
  ConvPass call = convolution(arguments, ConvGeometry(arguments), input->shape);
  add_prologue(arguments, call);
  require_per_channel(Named(arguments, "bias"), input, bias_size(call));
  require_per_channel(Named(arguments, "conv_scale"), input, bias_size(call), true);
  for (const Named& like_result : {side, out}) {
    require_like(like_result, input);
    require_shape(like_result, {call.result.shape});
  }
  if (out.tensor) require_no_overlap(out);
  const Named slope(arguments, "slope");
  require_per_channel(slope, input, 1);
  if (slope.tensor && input->device != "cpu") refuse("only the CPU takes a tensor as the slope");
  call.sources.insert({{kSide, "side_input"}, {kConvScale, "conv_scale"}, {kSlope, "slope"}});
  // An epilogue has no third operand.
  const int activations = input->device == "cpu" ? kActivations - 1 : kCommonActivations;
  call.epilogue = {parse_activation(arguments, "activation", activations),
                   arguments.get<double>("negative_slope"), 1, 1,
                   side.tensor && arguments.get<bool>("side_after_activation")};
  call.result.order = parse_order(arguments, input->ndim());
  return described(call, arguments);
}

Description describe_epilogue_grad(const Arguments& arguments) {
  const Named grad(arguments, "grad"), saved(arguments, "saved");
  const Activation activation = parse_activation(arguments, "activation");
  const std::string& name = arguments.get<std::string>("activation");
  if (grad->ndim() < 3 || grad->ndim() > 5) {
    refuse("grad must have 3 to 5 axes, got shape ", grad->shape);
  }
  require_below_limit("grad's element count", {product(grad->shape)});
  if (!saved.tensor != (activation == Activation::none)) {
    refuse("saved must be given exactly when there is an activation, got ", quoted(name));
  }
  require_like(saved, grad);
  require_shape(saved, {grad->shape});
  const bool sums = arguments.get<bool>("bias_grad");
  const Result result = saved.tensor
                            ? Result{grad->dtype, grad->shape,
                                     memory_order(grad->ndim(), is_channels_last(*saved.tensor))}
                            : Result{grad->dtype, {0}, {0}};
  const auto work = [=, &arguments] {
    Work work{"epilogue_grad", sentence(grad->dtype, " ", crossed(grad->shape), " ", name)};
    const Sizes strides = saved.tensor ? dense_strides(result.shape, result.order) : Sizes{};
    work.inputs.push_back({"grad", kGrad, *grad.tensor});
    if (saved.tensor) work.inputs.push_back({"saved", kSaved, *saved.tensor});
    if (saved.tensor) work.outputs.push_back({0, kResult, strides});
    if (sums) work.outputs.push_back({1, kBiasGrad, {1}});
    work.empty = has_zero(grad->shape) || work.outputs.empty();
    if (!contains(kFloatNames, grad->dtype)) return work;

    const std::size_t rank = grad->ndim() - 2;
    EpilogueGradProblem problem;
    problem.dtype = *native_dtype(grad->dtype);
    problem.batch = grad->shape[0].value();
    problem.channels = grad->shape[1].value();
    std::ranges::copy(values(drop(grad->shape, 2)), problem.size + kAxes - rank);
    problem.grad = to_strides(grad->strides, rank);
    problem.saved = to_strides(saved.tensor ? saved->strides : Sizes{}, rank);
    problem.result = to_strides(strides, rank);
    problem.activation = activation;
    problem.negative_slope = arguments.get<double>("negative_slope");
    work.problem = problem;
    return work;
  };
  return {{result, {accumulator(grad->dtype), {sums ? grad->shape[1] : 0}, {0}}}, work};
}

}  // namespace dilconv
