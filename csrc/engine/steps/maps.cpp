// Expressions of each element. A `take` after a map stores or sums more of it, in the same pass.
#include "engine/planner.h"

namespace dilconv::engine {
namespace {

using cpu::PointwiseProblem;

constexpr Index kInstructionWords = 4;

Index first_instruction(const Site& map) { return map.inputs() + map.step.reals.size(); }

std::vector<cpu::Instruction> instructions_of(const Site& site) {
  Index operands = first_instruction(site);
  const Index count = site.step.numbers.size() / kInstructionWords;
  site.require(site.inputs() < PointwiseProblem::kMostTensors && count > 0 &&
                   operands + count <= PointwiseProblem::kMostOperands,
               "an expression is empty or too long");
  std::vector<cpu::Instruction> instructions(count);
  for (Index i = 0; i < count; ++i, ++operands) {
    instructions[i].function =
        static_cast<Function>(site.number(kInstructionWords * i, 0, kFunctions - 1));
    for (int k = 0; k < 3; ++k)
      instructions[i].operands[k] = site.number(kInstructionWords * i + 1 + k, 0, operands - 1);
  }
  return instructions;
}

Type infer_map(const Site& site) {
  instructions_of(site);
  Shape shape = site.computed(0);
  for (Index i = 1; i < site.inputs(); ++i) {
    const Shape& next = site.computed(i);
    shape.insert(shape.begin(), std::max(next.size(), shape.size()) - shape.size(), 1);
    auto size = shape.rbegin();
    for (auto other = next.rbegin(); other != next.rend(); ++other, ++size) {
      if (*size == 1) *size = *other;
      site.require(*other == 1 || *other == *size,
                   sentence("shapes ", text_of(site.computed(0)), " and ", text_of(next),
                            " do not broadcast"));
    }
  }
  return {DType::float32, shape};
}

struct Take {
  Index operand;
  DType dtype;
  Index summed_axes;  // as bits
  bool averages;

  explicit Take(const Site& site) {
    const Index step = site.value(0) - site.planner.program.first_result();
    site.require(
        site.inputs() == 1 && step >= 0 && site.planner.program.steps[step].kind == StepKind::map,
        "it takes a map");
    const Site map(site.planner, step);
    operand =
        first_instruction(map) + site.number(0, 0, map.step.numbers.size() / kInstructionWords - 1);
    dtype = static_cast<DType>(site.number(1, 0, static_cast<Index>(DType::float16)));
    summed_axes = site.number(2, 0, (1 << site.type(0).rank()) - 1);
    averages = site.number(3, 0, 1);
    site.require(dtype == DType::float32 || (is_half(dtype) && summed_axes == 0),
                 "it gives another dtype");
  }
};

Type infer_take(const Site& site) {
  const Take take(site);
  Shape shape = site.type(0).shape;
  for (int a = 0; a < std::ssize(shape); ++a) {
    if (!(take.summed_axes >> a & 1)) continue;
    site.require(shape[a] > 0, "there is nothing to sum");
    shape[a] = 1;
  }
  return {take.dtype, shape};
}

// Its map has placed it.
View plan_take(const Site& site) { return *site.planner.views[site.planner.value_of(site.index)]; }

// The storage of a result, and then those of the inputs that it may overwrite.
std::vector<int> sharers(const PointwiseProblem& problem, std::span<const View> inputs,
                         const View& result, int operand) {
  std::vector<int> storages{result.place.storage};
  const auto later =
      std::span(problem.instructions).subspan(operand + 1 - inputs.size() - problem.numbers.size());
  for (const View& view : inputs) {
    const auto is_in_the_way = [&](const View& other) {
      const auto reads = [&](const cpu::Instruction& each) {
        return std::ranges::count(each.operands, &other - inputs.data());
      };
      return other.place.storage == view.place.storage &&
             (!other.is(view) || std::ranges::any_of(later, reads));
    };
    const Place there{view.place.storage, result.place.bytes};
    if (view.dtype == result.dtype &&
        view.is({result.dtype, result.shape, result.strides, there}) &&
        std::ranges::none_of(inputs, is_in_the_way))
      storages.push_back(view.place.storage);
  }
  return storages;
}

// It follows an input that has all of its elements, and of those one with channels last.
View plan_map(const Site& site) {
  Planner& planner = site.planner;
  const Shape& shape = site.result().shape;
  PointwiseProblem problem{
      shape, {}, {}, {site.step.reals.begin(), site.step.reals.end()}, instructions_of(site)};
  std::vector<View> views;
  std::optional<View> leader;
  for (Index i = 0; i < site.inputs(); ++i) {
    const View& view = views.emplace_back(site.view(i).expanded(shape));
    problem.inputs.push_back({view.dtype, view.strides});
    if (view.is_plain() && (!leader || view.innermost() < leader->innermost())) leader = view;
  }
  const DimOrder order = leader ? leader->order() : memory_order(shape.size(), false);

  std::vector<int> may_share;
  const auto add_result = [&](const View& view, int operand, bool averages) {
    if (may_share.size() < 2 && view.shape == shape)
      may_share = sharers(problem, std::span(views).first(site.inputs()), view, operand);
    problem.results.push_back({view.dtype, view.expanded(shape).strides, operand, averages});
    views.push_back(view);
  };
  std::optional<View> own;  // is stored only if more than takes read it
  for (const Index reader : planner.readers[planner.value_of(site.index)]) {
    if (reader >= 0 && planner.program.steps[reader].kind == StepKind::take) {
      const Site later(planner, reader);
      const Take take(later);
      const View view =
          take.summed_axes ? planner.scratch(later.result(), order) : planner.place(later, order);
      add_result(*(planner.views[planner.value_of(reader)] = view), take.operand, take.averages);
    } else if (!own) {
      own = planner.place(site, order);
      add_result(*own, first_instruction(site) + problem.instructions.size() - 1, false);
    }
  }
  site.require(views.size() <= PointwiseProblem::kMostTensors, "it has too many results");
  if (!problem.results.empty())
    planner.add(site.index, cpu::plan_pointwise(problem, planner.settings), views).may_share =
        may_share;
  return own.value_or(View{});
}

}  // namespace

const StepRule kMap{infer_map, plan_map}, kTake{infer_take, plan_take};

}  // namespace dilconv::engine
