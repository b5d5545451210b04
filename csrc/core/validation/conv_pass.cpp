#include "core/validation/conv_pass.h"

#include <algorithm>

#include "core/validation/checks.h"

namespace dilconv {
namespace {

// One entry if all are alike.
std::string brief(const Names& each) {
  const bool alike = std::ranges::count(each, each[0]) == std::ssize(each);
  return alike ? each[0] : joined(each, "x");
}

// Such as "float32 n1 c16>32 i56x56 k3x3 s1 d2 p2 g1 channels_last relu".
std::string summary(const ConvPass& call, const Sizes& pads, const Arguments& arguments) {
  const auto given = [&](const char* name) { return arguments.optional<TensorInfo>(name); };
  const bool reads_side = call.sources.contains(kSide) && given("side_input");
  const bool is_chain = arguments.contains("frozen");
  const ConvGeometry& geometry = call.geometry;
  Names strides, dilations, padding;
  for (std::size_t a = 0; a < geometry.rank(); ++a) {
    strides.push_back(text(geometry.strides[a]));
    dilations.push_back(text(geometry.dilations[a]));
    const Size &lo = pads[2 * a], &hi = pads[2 * a + 1];
    padding.push_back(lo == hi ? text(lo) : sentence(lo, "+", hi));
  }
  Names words{sentence(call.result.dtype, " n", call.input[0], " c", call.input[1], ">",
                       call.output[1], " i", crossed(drop(call.input, 2)), " k",
                       crossed(drop(call.weight, 2)), " s", brief(strides), " d", brief(dilations),
                       " p", brief(padding), " g", geometry.groups)};
  const auto name = [](Activation activation) {
    return std::string(kFunctionNames[static_cast<int>(activation)]);
  };
  const bool side_last = call.epilogue.side_after_activation;
  if (call.vect_c) words.push_back("vect_c");
  if (!call.vect_c && call.result.order.back() == 1) words.push_back("channels_last");
  if (call.prologue.scaled) words.push_back("input:scaled");
  if (call.prologue.activation != Activation::none) {
    words.push_back(sentence("input:", name(call.prologue.activation)));
  }
  if (is_chain && given("conv_scale")) words.push_back("scaled");
  if (is_chain && given("bias")) words.push_back("+bias");
  if (reads_side && !side_last) words.push_back("+side");
  if (call.epilogue.activation != Activation::none) words.push_back(name(call.epilogue.activation));
  if (reads_side && side_last) words.push_back("+side");
  if (is_chain && arguments.get<Size>("frozen") != 0) words.push_back("frozen");
  return joined(words, " ");
}

// A tensor as the kernels read it from this buffer.
TensorInfo readable(const ConvPass& call, ConvBuffer buffer, TensorInfo tensor,
                    const std::string& device) {
  if (buffer == kInput || buffer == kWeight || buffer == kOutput || buffer == kSide) {
    const bool splits_quads = call.vect_c && buffer != kWeight && tensor.strides.back() != 1;
    return splits_quads ? densely(tensor, memory_order(tensor.ndim(), false)) : tensor;
  }
  if (buffer == kConvScale) tensor.shape = {call.result.shape[1] * (call.vect_c ? 4 : 1)};
  return {tensor.shape, dense_strides(tensor.shape, memory_order(tensor.ndim(), false)),
          accumulator(call.result.dtype), device};
}

}  // namespace

std::string accumulator(const std::string& dtype) {
  return contains({"bfloat16", "float16", "int8"}, dtype) ? "float32" : dtype;
}

Strides to_strides(const Sizes& given, std::size_t rank) {
  Strides strides;
  if (given.empty()) return strides;
  // Only an axis of size 1 can have a stride past the limit.
  const auto at = [&](std::size_t axis) { return given[axis].value() % kSizeLimit; };
  strides.batch = at(0);
  strides.channel = at(1);
  for (std::size_t a = 0; a < rank; ++a) strides.spatial[kAxes - rank + a] = at(2 + a);
  strides.quads = given.size() == rank + 3;
  return strides;
}

Work ConvPass::work(const Arguments& arguments) const {
  const Sizes pads = geometry.pads(drop(input, 2), drop(weight, 2));
  const ConvBuffer written = pass == Pass::forward      ? kOutput
                             : pass == Pass::input_grad ? kInput
                                                        : kWeight;
  Work work{Names{"forward", "input_grad", "weight_grad"}[static_cast<int>(pass)],
            summary(*this, pads, arguments)};
  const TensorInfo* out = arguments.optional<TensorInfo>("out");
  std::map<ConvBuffer, Sizes> strides{
      {written, out ? out->strides : dense_strides(result.shape, result.order)}};
  work.outputs.push_back({0, written, strides[written]});
  if (keeps_preactivation) work.outputs.push_back({1, kPreactivation, strides[written]});
  work.empty = has_zero(input) || has_zero(weight) || has_zero(output);
  const bool int8 = result.dtype == "int8" && arguments.contains("activation");
  work.torch_has_op = !int8;
  if (work.empty || !(int8 || contains(kFloatNames, result.dtype))) return work;

  const std::string& device = arguments.get<TensorInfo>(sources.begin()->second).device;
  for (const auto& [buffer, name] : sources) {
    const TensorInfo* tensor = arguments.optional<TensorInfo>(name);
    if (!tensor) continue;
    work.inputs.push_back({name, buffer, readable(*this, buffer, *tensor, device)});
    strides[buffer] = work.inputs.back().form.strides;
  }

  const std::size_t rank = geometry.rank();
  ConvProblem problem;
  problem.pass = pass;
  problem.dtype = *native_dtype(result.dtype);
  problem.rank = static_cast<int>(rank);
  problem.batch = input[0].value();
  problem.groups = geometry.groups.value();
  problem.in_channels = weight[1].value();
  problem.out_channels = weight[0].value() / problem.groups;
  for (std::size_t a = 0; a < rank; ++a) {
    const Index size = input[a + 2].value(), taps = weight[a + 2].value();
    const Index lo = pads[2 * a].value(), hi = pads[2 * a + 1].value();
    // A stride or dilation that never applies may be of any size, so it is cut down.
    problem.axes[kAxes - rank + a] = {size,
                                      output[a + 2].value(),
                                      taps,
                                      std::min(geometry.strides[a].value(), size + lo + hi),
                                      taps > 1 ? geometry.dilations[a].value() : 1,
                                      lo};
    problem.causal[kAxes - rank + a] = geometry.is_causal(a, pads, taps);
  }
  problem.input = to_strides(strides[kInput], rank);
  problem.weight = to_strides(strides[kWeight], rank);
  problem.output = to_strides(strides[kOutput], rank);
  problem.side = to_strides(strides[kSide], rank);
  problem.epilogue = epilogue;
  problem.prologue = prologue;
  work.problem = problem;
  return work;
}

}  // namespace dilconv
