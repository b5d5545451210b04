#include "engine/planner.h"

namespace dilconv::engine {
namespace {

// A result is written straight into so many nested concatenations and permutations.
constexpr int kMostDepth = 12;

const StepRule& rule_of(StepKind kind) {
  static const StepRule* const kRules[] = {
      &kPermute, &kSlice, &kReshape, &kExpand,  &kUnfold,      &kConcatenate, &kConvolve,
      &kPool,    &kMap,   &kConvert, &kFold,    &kNormMoments, &kLayerNorm,   &kResize,
      &kLookup,  &kCount, &kRecur,   &kFourier, &kNoise,       &kTake,        &kWeightGrad};
  static_assert(std::size(kRules) == std::size(kStepNames));
  return *kRules[static_cast<int>(kind)];
}

// Runs `body`, and says in any refusal which step it is about.
template <class Body>
auto at_step(const Step& step, const Body& body) {
  try {
    return body();
  } catch (const ArgumentError& error) {
    refuse(kStepNames[static_cast<int>(step.kind)],
           step.layer.empty() ? "" : " in layer " + quoted(step.layer), ": ", error.what());
  }
}

}  // namespace

Site::Site(Planner& owner, Index number)
    : planner(owner), index(number), step(owner.program.steps[number]) {}

void Site::require(bool holds, const std::string& what) const {
  if (!holds) refuse(what);
}

Index Site::value(Index input) const {
  require(has(input), "an input is missing");
  return step.inputs[input];
}

const Type& Site::type(Index input) const { return planner.types[value(input)]; }

const Shape& Site::floats(Index input) const {
  require(type(input).dtype == DType::float32, "it takes float32");
  return type(input).shape;
}

const Shape& Site::computed(Index input) const {
  return is_half(type(input).dtype) ? type(input).shape : floats(input);
}

const View& Site::view(Index input) const { return *planner.views[value(input)]; }
const Type& Site::result() const { return planner.types[planner.value_of(index)]; }

Index Site::number(Index i, Index least, Index most) const {
  require(i < std::ssize(step.numbers) && least <= step.numbers[i] && step.numbers[i] <= most,
          "a number is missing or out of range");
  return step.numbers[i];
}

Index Site::size(Index i) const {
  require(i < std::ssize(step.sizes), "a size is missing");
  return planner.sizes[step.sizes[i]];
}

Shape Site::sizes(Index first, Index count) const {
  Shape found;
  for (Index i = first; i < first + count; ++i) found.push_back(size(i));
  return found;
}

double Site::real(Index i) const {
  require(i < std::ssize(step.reals), "a real number is missing");
  return step.reals[i];
}

Buffers BoundPlan::addresses(const Frame& frame) const {
  Buffers all;
  for (const auto& [buffer, place] : buffers) all.set(buffer, frame.at(place));
  return all;
}

std::shared_ptr<void> BoundPlan::packed(const Frame& frame) const {
  if (plan.packing.bytes == 0) return {};
  return frame.packed[weight]->get(plan.packing, packing_bytes, [&](void* memory) {
    Buffers all = addresses(frame);
    all.set(kPackedWeight, memory);
    plan.packing.pack(all, frame.launch);
  });
}

void BoundPlan::run(const Frame& frame) const {
  const std::shared_ptr<void> weights = packed(frame);
  Buffers all = addresses(frame);
  if (weights) all.set(kPackedWeight, weights.get());
  plan.run(all, frame.launch);
}

Planner::Planner(const Program& planned, std::span<const View> inputs, const Conditions& given,
                 PackingBudgets& packing)
    : program(planned),
      conditions(given),
      budgets(packing),
      readers(value_of(program.steps.size())),
      first_scratch_(program.first_result() + program.outputs.size()) {
  std::vector<Shape> shapes;
  for (const View& input : inputs) shapes.push_back(input.shape);
  sizes = program.evaluate(shapes);
  const auto add_stored = [&](DType dtype, const Shape& shape, const Shape& strides) {
    views.push_back(View{dtype, shape, strides, {static_cast<int>(types.size())}});
    types.push_back({dtype, shape});
  };
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (const Input& wanted = program.inputs[i]; inputs[i].dtype != wanted.dtype) {
      refuse("input ", quoted(wanted.name), " must be ",
             kDTypeNames[static_cast<int>(wanted.dtype)], ", got ",
             kDTypeNames[static_cast<int>(inputs[i].dtype)]);
    }
    add_stored(inputs[i].dtype, inputs[i].shape, inputs[i].strides);
  }
  for (const Constant& constant : program.constants) {
    add_stored(constant.dtype, constant.shape, dense(constant.shape, constant.order));
  }
  views.resize(readers.size());
  for (Index s = 0; s < std::ssize(program.steps); ++s) {
    const Step& step = program.steps[s];
    at_step(step, [&] {
      types.push_back(rule_of(step.kind).infer(Site(*this, s)));
      element_count(types.back().shape);
    });
    for (const Index input : step.inputs) {
      if (input >= 0) readers[input].push_back(s);
    }
  }
  for (const Output& each : program.outputs) {
    if (!each.order.empty() && std::ssize(each.order) != types[each.value].rank())
      Words::damaged("an output's order has another rank");
    readers[each.value].push_back(-1);
    output_orders_.push_back(each.order);
  }
}

void Planner::plan(Schedule& schedule) {
  for (Index s = 0; s < std::ssize(program.steps); ++s) {
    const Site site(*this, s);
    const Type& type = site.result();
    at_step(site.step, [&] {
      views[value_of(s)] = element_count(type.shape) == 0
                               ? scratch(type, memory_order(type.rank(), false))
                               : rule_of(site.step.kind).plan(site);
    });
  }
  for (std::size_t i = 0; i < program.outputs.size(); ++i) {
    const View& view = *views[program.outputs[i].value];
    schedule.outputs.push_back(
        output(i, view.is_plain() ? view.order() : memory_order(view.rank(), false)));
    copy(program.outputs[i].value - program.first_result(), view, schedule.outputs.back());
  }
  finish_convolutions(*this);
  join_in_strips(*this);
  std::erase_if(calls, [](const Call& call) { return !call.run; });
  schedule.arena_bytes = plan_memory(calls, first_scratch_, scratch_bytes_, schedule.offsets);
  for (const Call& call : calls)
    schedule.workspace_bytes = std::max(schedule.workspace_bytes, call.workspace);
  schedule.calls = std::move(calls);
}

View Planner::output(std::size_t number, const DimOrder& wish) {
  DimOrder& order = output_orders_[number];
  if (order.empty()) order = wish;
  const auto& [dtype, shape] = types[program.outputs[number].value];
  return {dtype, shape, dense(shape, order), {static_cast<int>(program.first_result() + number)}};
}

View Planner::scratch(const Type& type, const DimOrder& order) {
  scratch_bytes_.push_back(element_count(type.shape) * element_size(type.dtype));
  return {type.dtype,
          type.shape,
          dense(type.shape, order),
          {static_cast<int>(first_scratch_ + scratch_bytes_.size() - 1)}};
}

// A pool needs its input dense, so that stays out of concatenations.
bool Planner::has_destination(Index value, int depth) const {
  const auto is = [&](Index reader, StepKind kind) {
    return reader >= 0 && program.steps[reader].kind == kind;
  };
  const std::vector<Index>& all = readers[value];
  if (depth > kMostDepth ||
      std::ranges::any_of(all, [&](Index r) { return is(r, StepKind::pool); }))
    return false;
  return std::ranges::any_of(all, [&](Index r) {
    return r < 0 || is(r, StepKind::concatenate) ||
           (is(r, StepKind::permute) && has_destination(value_of(r), depth + 1));
  });
}

View Planner::place(Index value, const DimOrder& order, int depth) {
  if (views[value]) return *views[value];  // a concatenation that has a part already
  for (std::size_t i = 0; i < program.outputs.size(); ++i) {
    if (program.outputs[i].value == value) return *(views[value] = output(i, order));
  }
  for (const Index reader : has_destination(value, depth) ? readers[value] : std::vector<Index>{}) {
    const Site site(*this, reader);
    if (site.step.kind == StepKind::concatenate) {
      const int axis = site.axis(0, types[value]);
      Index start = 0;
      for (Index i = 0; site.value(i) != value; ++i) start += site.type(i).shape[axis];
      return *(views[value] = place(value_of(reader), order, depth + 1)
                                  .sliced(axis, start, types[value].shape[axis]));
    }
    if (site.step.kind == StepKind::permute && has_destination(value_of(reader), depth + 1)) {
      const DimOrder back = inverse(DimOrder(site.step.numbers.begin(), site.step.numbers.end()));
      DimOrder moved;
      for (const int axis : order) moved.push_back(back[axis]);
      return *(views[value] = place(value_of(reader), moved, depth + 1).permuted(back));
    }
  }
  return *(views[value] = scratch(types[value], order));
}

View Planner::as_dense(const Site& site, const View& view, const DimOrder& order) {
  if (view.is_dense(order)) return {view.dtype, view.shape, dense(view.shape, order), view.place};
  const View result = scratch({view.dtype, view.shape}, order);
  copy(site.index, view, result);
  return result;
}

void Planner::copy(Index step, const View& from, const View& to) {
  if (from.is(to) || element_count(to.shape) == 0) return;
  const bool floats = from.dtype == to.dtype && (to.dtype == DType::float32 || is_half(to.dtype));
  add(step,
      floats ? cpu::plan_pointwise(
                   {to.shape, {{from.dtype, from.strides}}, {{to.dtype, to.strides}}}, settings)
             : cpu::plan_conversion(to.shape, from.dtype, from.strides, to.dtype, to.strides,
                                    settings),
      {from, to});
}

Call& Planner::add(Index step, Plan plan, const std::vector<View>& buffers) {
  const Note note{step, plan.algorithm, text_of(buffers[0].shape), "", ""};
  BoundPlan bound{std::move(plan), {}};
  for (const View& view : buffers) bound.buffers.emplace_back(bound.buffers.size(), view.place);
  return calls.emplace_back(call_of(std::move(bound), note));
}

Call call_of(BoundPlan bound, Note note) {
  Call call{{std::move(note)}, {}, {}, bound.plan.workspace, {}};
  for (const auto& buffer : bound.buffers) call.storages.push_back(buffer.second.storage);
  call.run = [bound = std::move(bound)](const Frame& frame) { bound.run(frame); };
  return call;
}

Schedule::Schedule(const Program& program, std::span<const View> inputs,
                   const Conditions& conditions, PackingBudgets& budgets) {
  Planner(program, inputs, conditions, budgets).plan(*this);
}

}  // namespace dilconv::engine
