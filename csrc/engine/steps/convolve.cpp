// Convolutions, their weight gradients, and pools. They go through the ops' own validation, by the
// ops' names for arguments.
#include "core/validation/conv_calls.h"
#include "core/validation/window_calls.h"
#include "cpu/conv/backend.h"
#include "cpu/runtime/moments.h"
#include "cpu/window/backend.h"
#include "engine/planner.h"

namespace dilconv::engine {
namespace {

// In the order of a step's inputs.
constexpr const char* kTensors[] = {"input",        "weight",      "bias",        "side_input",
                                    "conv_scale",   "input_scale", "input_shift", "input_centre",
                                    "input_slopes", "input_gains", "slope"};
constexpr const char* kPaddingRules[] = {"explicit", "same", "causal"};
// Fewer leave most of a vector empty, so vectors had better run along rows.
constexpr Index kFewestLastChannels = 8;
// These bound the time that a damaged program's convolution takes to plan.
constexpr Index kLargestStep = 1 << 24;

Sizes numbers_of(const Site& site, Index first, Index count) {
  Sizes found;
  for (Index i = first; i < first + count; ++i) found.push_back(site.number(i, 0, kLargestStep));
  return found;
}

Sizes sizes_of(const Site& site, Index first, Index count) {
  const Shape sizes = site.sizes(first, count);
  return {sizes.begin(), sizes.end()};
}

TensorInfo in_order(const Site& site, Index input) {
  const Shape& shape = site.floats(input);
  return View{DType::float32, shape, dense(shape, memory_order(shape.size(), false)), {}}.info();
}

bool is_weight_grad(const Site& site) { return site.step.kind == StepKind::weight_grad; }

// A weight gradient reads the result's gradient in place of the weight, and has no epilogue.
const char* name_of(const Site& site, Index input) {
  if (!is_weight_grad(site)) return kTensors[input];
  site.require(input < 2 || std::string_view(kTensors[input]).starts_with("input"),
               "it takes no epilogue");
  return input == 1 ? "grad_output" : kTensors[input];
}

Description describe(const Arguments& arguments) {
  return arguments.contains("weight_size") ? describe_conv_weight_grad(arguments)
                                           : describe_conv_chain(arguments);
}

Arguments conv_arguments(const Site& site) {
  const Index rank = site.type(0).rank() - 2;
  site.require(rank >= 1 && rank <= kAxes && site.has(1),
               "it takes a weight and 1 to 3 spatial axes");
  const auto activation = [&](Index i) {
    return std::string(kFunctionNames[site.number(i, 0, kActivations - 1)]);
  };
  const DimOrder order = memory_order(rank + 2, false);
  Arguments arguments;
  arguments.insert({{"groups", Size(site.number(0, 1, kLargestSize))},
                    {"transposed", site.number(1, 0, 1) != 0},
                    {"padding_rule", std::string(kPaddingRules[site.number(2, 0, 2)])},
                    {"input_activation", activation(3)},
                    {"activation", activation(4)},
                    {"side_after_activation", site.number(5, 0, 1) != 0},
                    {"stride", numbers_of(site, 6, rank)},
                    {"dilation", numbers_of(site, 6 + rank, rank)},
                    {"output_padding", numbers_of(site, 6 + 2 * rank, rank)},
                    {"causal", numbers_of(site, 6 + 3 * rank,
                                          std::ssize(site.step.numbers) > 6 + 3 * rank ? rank : 0)},
                    {"padding", sizes_of(site, 0, 2 * rank)},
                    {"input_slope", site.real(0)},
                    {"negative_slope", site.real(1)},
                    {"dim_order", Sizes(order.begin(), order.end())},
                    {"frozen", Size(0)}});
  for (Index i = 0; i < std::ssize(kTensors); ++i) {
    if (site.has(i)) arguments[name_of(site, i)] = in_order(site, i);
  }
  if (is_weight_grad(site)) {
    site.number(1, 0, 0);
    arguments["weight_size"] = sizes_of(site, 2 * rank, rank + 2);
  } else if (std::ssize(site.step.sizes) > 2 * rank) {
    arguments["output_padding"] = sizes_of(site, 2 * rank, rank);
  }
  return arguments;
}

Type infer_convolve(const Site& site) {
  return {DType::float32, values(describe(conv_arguments(site)).results[0].shape)};
}

std::size_t own_bytes(const Planner& planner, Index constant) {
  return own_packing_bytes(planner.program.constants[constant].bytes());
}

// What the CPU offers for a convolution, with weights packed into at most its budget. While that is
// undecided, any packing is offered.
const std::vector<Plan>& offers_for(Planner& planner, const Convolution& conv, const Work& work,
                                    Settings settings) {
  auto problem = std::get<ConvProblem>(work.problem);
  problem.epilogue.moments = conv.moment_rows > 0;
  settings.frozen = conv.weight >= 0;
  settings.every_variant = planner.conditions.variant.has_value();
  settings.every_packing = settings.frozen && planner.budgets.bytes.empty();
  if (settings.frozen) {
    settings.most_packed_bytes = settings.every_packing
                                     ? own_bytes(planner, conv.weight) + planner.budgets.shared
                                     : planner.budgets.bytes[conv.weight];
  }
  std::string key =
      sentence(work.op, work.summary, " ", settings.threads, " ", problem.epilogue.moments, " ",
               settings.every_packing, " ", static_cast<Index>(settings.most_packed_bytes));
  for (const bool causal : problem.causal) key += '0' + causal;
  for (const auto& [name, view] : conv.views)
    key += name + text_of(view.shape) + text_of(view.strides);
  key.append(reinterpret_cast<const char*>(&problem.prologue.negative_slope), sizeof(double));
  key.append(reinterpret_cast<const char*>(&problem.epilogue.negative_slope), sizeof(double));
  const auto [entry, is_new] = planner.offers.try_emplace(key);
  if (!is_new) return entry->second;
  std::string refusal = "there is no such algorithm";
  for (Plan& plan : cpu::plan_conv(problem, settings)) {
    if (plan.algorithm != planner.conditions.algorithm.value_or(plan.algorithm)) continue;
    if (!plan.refusal.empty()) refusal = plan.refusal;
    if (plan.refusal.empty() && plan.variant == planner.conditions.variant.value_or(plan.variant))
      entry->second.push_back(std::move(plan));
  }
  if (entry->second.empty()) {
    refuse("options.algorithm is ", quoted(planner.conditions.algorithm.value_or("")),
           ", which cannot run ", work.op, " on ", work.summary, ": ", refusal);
  }
  std::ranges::stable_sort(entry->second, {}, &Plan::cost);
  return entry->second;
}

// The result is valid as long as the convolution is.
Work work_of(Convolution& conv) {
  for (const auto& [name, view] : conv.views) conv.arguments[name] = view.info();
  const View& out = conv.views.at("out");
  const DimOrder order = memory_order(out.rank(), out.innermost() == 1);
  conv.arguments["dim_order"] = Sizes(order.begin(), order.end());
  conv.arguments["frozen"] = Size(conv.weight >= 0);
  Work work = describe(conv.arguments).work();
  if (work.empty) refuse("an operand is empty");
  return work;
}

// A tensor that the forward pass saved, and that a map combines with this step's result.
const View* saved_partner(const Site& site) {
  const Planner& planner = site.planner;
  for (const Index reader : planner.readers[planner.value_of(site.index)]) {
    if (reader < 0 || planner.program.steps[reader].kind != StepKind::map) continue;
    for (const Index other : planner.program.steps[reader].inputs) {
      if (other < std::ssize(planner.program.inputs) &&
          planner.types[other].shape == site.result().shape)
        return &*planner.views[other];
    }
  }
  return nullptr;
}

// Channels go last, unless the best kernel for that runs along rows anyway. An input gradient lies
// as its input did.
DimOrder choose_order(const Site& site, Convolution conv) {
  const auto& [dtype, shape] = site.result();
  const DimOrder first = memory_order(shape.size(), false), last = memory_order(shape.size(), true);
  if (shape[1] < kFewestLastChannels || is_weight_grad(site)) return first;
  if (const View* partner = conv.arguments.get<bool>("transposed") ? saved_partner(site) : nullptr)
    return partner->innermost() == 1 ? last : first;
  conv.views["out"] = {dtype, shape, dense(shape, last), {}};
  const Plan& best = offers_for(site.planner, conv, work_of(conv), site.planner.settings)[0];
  return best.is_planar && !(site.has(3) && site.view(3).innermost() == 1) ? first : last;
}

View plan_convolve(const Site& site) {
  Planner& planner = site.planner;
  Convolution conv{site.index, conv_arguments(site), {}};
  for (Index i = 0; i < std::ssize(kTensors); ++i) {
    if (!site.has(i)) continue;
    View view = site.view(i);
    if (view.rank() == 0 && i == 4) view = view.expanded({site.result().shape[1]});
    const bool any_strides = i <= 1 || i == 3;
    conv.views[name_of(site, i)] =
        any_strides ? planner.as_plain(site, view)
                    : planner.as_dense(site, view, memory_order(view.rank(), false));
  }
  const Index constant = site.value(1) - planner.program.inputs.size();
  if (!is_weight_grad(site)) {
    if (Range{0, std::ssize(planner.program.constants)}.contains(constant)) conv.weight = constant;
    for (const Index reader : planner.readers[planner.value_of(site.index)]) {
      if (reader >= 0 && planner.program.steps[reader].kind == StepKind::moments)
        conv.moment_rows = 1;
    }
  }
  const View result = conv.views["out"] = planner.place(site, choose_order(site, conv));
  conv.offers = offers_for(planner, conv, work_of(conv), planner.settings);
  conv.call = planner.calls.size();
  planner.calls.resize(conv.call + 2);
  planner.convolutions.push_back(std::move(conv));
  return result;
}

// Makes a plan fill the Moments in buffer `buffer`, which are so far only memory.
void start_moments(Plan& plan, int buffer, Index rows, Index channels) {
  plan.run = [=, run = std::move(plan.run)](Buffers buffers, const Launch& launch) {
    cpu::Moments moments(buffers[buffer], rows, channels);
    moments.clear();
    buffers.set(buffer, &moments);
    run(buffers, launch);
  };
}

Call moments_call(const Planner& planner, Index step, const View& view, Place sums, Index rows) {
  MomentsProblem problem{view.dtype, view.shape[0], view.shape[1], {1, 1, 1}, view.conv_strides()};
  std::copy_backward(view.shape.begin() + 2, view.shape.end(), std::end(problem.size));
  BoundPlan bound{cpu::plan_moment_sums(problem, planner.settings), {{0, view.place}, {1, sums}}};
  start_moments(bound.plan, 1, rows, view.shape[1]);
  return call_of(std::move(bound), {step, "moments", text_of(view.shape), "", ""});
}

Arguments pool_arguments(const Site& site) {
  const Index rank = site.type(0).rank() - 2;
  site.require(rank >= 1 && rank <= kAxes, "it takes 1 to 3 spatial axes");
  Arguments arguments;
  arguments.insert({{"input", in_order(site, 0)},
                    {"ceil_mode", site.number(1, 0, 1) != 0},
                    {"count_include_pad", site.number(2, 0, 1) != 0},
                    {"dilation", numbers_of(site, 4, rank)},
                    {"kernel_size", sizes_of(site, 0, rank)},
                    {"stride", sizes_of(site, rank, rank)},
                    {"padding", sizes_of(site, 2 * rank, rank)}});
  const Index divisor = site.number(3, -kLargestSize, kLargestSize);
  if (divisor != 0) arguments["divisor_override"] = Size(divisor);
  return arguments;
}

Description describe_pool(const Site& site, const Arguments& arguments) {
  return site.number(0, 0, 1) ? describe_avg_pool(arguments) : describe_max_pool(arguments);
}

Type infer_pool(const Site& site) {
  return {DType::float32, values(describe_pool(site, pool_arguments(site)).results[0].shape)};
}

// The kernels take dense tensors. A 1D pool is posed in 2D, which has a channels-last form.
View plan_pool(const Site& site) {
  Planner& planner = site.planner;
  const bool last = site.view(0).innermost() == 1;
  const DimOrder order = memory_order(site.result().rank(), last);
  View source = planner.as_dense(site, site.view(0), order);
  const View result = planner.scratch(site.result(), order);
  Arguments arguments = pool_arguments(site);
  if (source.rank() == 3) {
    source.shape.insert(source.shape.begin() + 2, 1);
    for (const std::string name : {"kernel_size", "stride", "padding", "dilation"}) {
      Sizes& sizes = std::get<Sizes>(arguments[name]);
      sizes.insert(sizes.begin(), name == "padding" ? 0 : 1);
    }
  }
  source.strides = dense(source.shape, memory_order(source.rank(), last));
  arguments["input"] = source.info();
  const Work work = describe_pool(site, arguments).work();
  site.require(!work.empty && source.is({source.dtype, source.shape,
                                         values(work.inputs[0].form.strides), source.place}),
               "its input is empty");
  Plan plan = cpu::plan_window(std::get<WindowProblem>(work.problem), planner.settings).front();
  const Note note{site.index, work.op, work.summary, plan.algorithm, plan.variant};
  planner.calls.push_back(call_of(
      {std::move(plan), {{kWindowOperand, source.place}, {kWindowResult, result.place}}}, note));
  return result;
}

}  // namespace

const StepRule kConvolve{infer_convolve, plan_convolve}, kWeightGrad{infer_convolve, plan_convolve},
    kPool{infer_pool, plan_pool};

void gather_moments(const Site& site, Place sums, Index rows) {
  Planner& planner = site.planner;
  for (Convolution& conv : planner.convolutions) {
    const bool is_free = conv.moment_rows > 0 && conv.moments.storage < 0;
    if (planner.value_of(conv.step) != site.value(0) || !is_free) continue;
    conv.moments = sums;
    conv.moment_rows = rows;
    return;
  }
  const View source = planner.as_plain(site, site.view(0));
  planner.calls.push_back(moments_call(planner, site.index, source, sums, rows));
}

BoundPlan bind_convolution(Planner& planner, Convolution& conv, const Settings& settings,
                           Note& note) {
  const Work work = work_of(conv);
  const std::size_t budget = conv.weight < 0 ? 0 : planner.budgets.bytes[conv.weight];
  // Its offers may be from before the budgets were decided.
  const bool fits = !conv.offers.empty() && conv.offers[0].packing.bytes <= budget;
  BoundPlan bound{
      (fits ? conv.offers : offers_for(planner, conv, work, settings))[0], {}, conv.weight, budget};
  for (const Work::Input& input : work.inputs)
    bound.buffers.emplace_back(input.buffer, conv.views.at(input.argument).place);
  bound.buffers.emplace_back(work.outputs[0].buffer, conv.views.at("out").place);
  note = {conv.step, work.op, work.summary, bound.plan.algorithm, bound.plan.variant};
  return bound;
}

void finish_convolutions(Planner& planner) {
  if (planner.budgets.bytes.empty()) {
    std::vector<std::vector<Plan>> offers(planner.program.constants.size());
    std::vector<std::size_t> own;
    for (std::size_t c = 0; c < offers.size(); ++c) own.push_back(own_bytes(planner, c));
    for (const Convolution& conv : planner.convolutions) {
      if (conv.weight >= 0) offers[conv.weight] = conv.offers;
    }
    planner.budgets.bytes = share_packing_bytes(offers, own, planner.budgets.shared);
  }
  for (Convolution& conv : planner.convolutions) {
    Note note;
    BoundPlan bound = bind_convolution(planner, conv, planner.settings, note);
    conv.cost = bound.plan.cost;
    const View& out = conv.views.at("out");
    const bool wants_moments = conv.moments.storage >= 0, gives_moments = bound.plan.gives_moments;
    if (wants_moments && gives_moments) {
      start_moments(bound.plan, kMoments, conv.moment_rows, out.shape[1]);
      bound.buffers.emplace_back(kMoments, conv.moments);
      note.problem += " moments";
    }
    planner.calls[conv.call] = call_of(std::move(bound), note);
    if (wants_moments && !gives_moments)
      planner.calls[conv.call + 1] =
          moments_call(planner, conv.step, out, conv.moments, conv.moment_rows);
  }
}

}  // namespace dilconv::engine
