// Steps that make each element by itself: expressions, conversions, look-ups and resizing.
#include <numeric>

#include "engine/planner.h"

namespace dilconv::engine {
namespace {

using cpu::PointwiseProblem;

constexpr Index kInstructionWords = 4;
constexpr Index kLongestResizedAxis = 1 << 24;  // a float counts no further

std::vector<cpu::Instruction> instructions_of(const Site& site) {
  Index operands = site.inputs() + site.step.reals.size();
  const Index count = site.step.numbers.size() / kInstructionWords;
  site.require(site.inputs() <= PointwiseProblem::kMostInputs && count > 0 &&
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
  Shape shape = site.floats(0);
  for (Index i = 1; i < site.inputs(); ++i) {
    const Shape& next = site.floats(i);
    shape.insert(shape.begin(), std::max(next.size(), shape.size()) - shape.size(), 1);
    auto size = shape.rbegin();
    for (auto other = next.rbegin(); other != next.rend(); ++other, ++size) {
      if (*size == 1) *size = *other;
      site.require(*other == 1 || *other == *size,
                   sentence("shapes ", text_of(site.floats(0)), " and ", text_of(next),
                            " do not broadcast"));
    }
  }
  return {DType::float32, shape};
}

// It follows an input that has all of its elements, and of those one with channels last.
View plan_map(const Site& site) {
  const Shape& shape = site.result().shape;
  std::vector<View> views;
  std::optional<View> leader;
  for (Index i = 0; i < site.inputs(); ++i) {
    const View& view = views.emplace_back(site.view(i).expanded(shape));
    if (view.is_plain() && (!leader || view.innermost() < leader->innermost())) leader = view;
  }
  const View result =
      site.planner.place(site, leader ? leader->order() : memory_order(shape.size(), false));
  PointwiseProblem problem{
      shape, {}, {site.step.reals.begin(), site.step.reals.end()}, instructions_of(site)};
  for (const View& view : views) problem.strides.push_back(view.strides);
  problem.strides.push_back(result.strides);

  std::vector<int> may_share{result.place.storage};
  for (const View& view : views) {
    const auto is_another_part = [&](const View& other) {
      return other.place.storage == view.place.storage && !other.is(view);
    };
    const View there{result.dtype, shape, result.strides, {view.place.storage, result.place.bytes}};
    if (view.is(there) && std::ranges::none_of(views, is_another_part))
      may_share.push_back(view.place.storage);
  }
  views.push_back(result);
  site.planner.add(site.index, cpu::plan_pointwise(problem, site.planner.settings), views)
      .may_share = may_share;
  return result;
}

Type infer_convert(const Site& site) {
  const auto dtype = static_cast<DType>(site.number(0, 0, static_cast<Index>(DType::boolean)));
  site.require(dtype != DType::bfloat16 && dtype != DType::float16, "it takes no half type");
  return {dtype, site.type(0).shape};
}

View plan_convert(const Site& site) {
  const View result = site.planner.place(site, site.view(0).order());
  site.planner.copy(site.index, site.view(0), result);
  return result;
}

Type infer_lookup(const Site& site) {
  const Shape& table = site.floats(0);
  site.require(!table.empty() && site.type(1).dtype == DType::int64,
               "it takes a table and int64 indices");
  Shape shape = site.type(1).shape;
  shape.insert(shape.end(), table.begin() + 1, table.end());
  return {DType::float32, shape};
}

View plan_lookup(const Site& site) {
  Planner& planner = site.planner;
  const auto in_order = [&](const View& view) {
    return planner.as_dense(site, view, memory_order(view.rank(), false));
  };
  const View table = in_order(site.view(0)), indices = in_order(site.view(1));
  const View result = planner.scratch(site.result(), memory_order(site.result().rank(), false));
  const Index count = element_count(indices.shape);
  planner.add(site.index,
              cpu::plan_lookup(table.shape[0], element_count(result.shape) / count, count,
                               planner.settings),
              {table, indices, result});
  return result;
}

Type infer_count(const Site& site) { return {DType::int64, {site.size(1)}}; }

View plan_count(const Site& site) {
  const View result = site.planner.scratch(site.result(), {0});
  const auto fill = [start = site.size(0), count = site.size(1)](const Buffers& buffers,
                                                                 const Launch&) {
    std::iota(static_cast<Index*>(buffers[0]), static_cast<Index*>(buffers[0]) + count, start);
  };
  site.planner.add(site.index, {"count", "", "", 0, 0, fill}, {result});
  return result;
}

cpu::Resizing mode_of(const Site& site) {
  constexpr auto kLast = static_cast<Index>(cpu::Resizing::nearest_exact);
  return static_cast<cpu::Resizing>(site.number(0, 0, kLast));
}

Type infer_resize(const Site& site) {
  mode_of(site), site.number(1, 0, 1);
  Shape shape = site.floats(0);
  const Index rank = site.step.sizes.size();
  site.require(rank >= 1 && rank <= kAxes && std::ssize(shape) == rank + 2,
               "it takes 1 to 3 spatial axes");
  for (Index a = 0; a < rank; ++a) {
    const double factor = site.real(a);
    site.require(std::min(shape[a + 2], site.size(a)) > 0 &&
                     std::max(shape[a + 2], site.size(a)) <= kLongestResizedAxis,
                 "each size must be from 1 to 2^24");
    site.require(
        factor == 0 || (factor > 1.0 / kLongestResizedAxis && factor < kLongestResizedAxis),
        "a factor is out of range");
    shape[a + 2] = site.size(a);
  }
  return {DType::float32, shape};
}

// Where the two tensors lie differently, the source is the one to be copied.
View plan_resize(const Site& site) {
  Planner& planner = site.planner;
  View source = site.view(0);
  const int rank = source.rank() - 2;
  const auto is_last = [](const View& view) { return view.shape[1] > 1 && view.strides[1] == 1; };
  const View result = planner.place(site, memory_order(rank + 2, is_last(source)));
  const bool last = is_last(result);
  if (is_last(source) != last)
    source = planner.as_dense(site, source, memory_order(rank + 2, last));
  source = planner.as_plain(site, source);
  cpu::ResizeProblem problem{source.shape[0],       source.shape[1],       {},
                             source.conv_strides(), result.conv_strides(), last};
  const cpu::Resizing mode = mode_of(site);
  for (int a = 0; a < kAxes; ++a) {
    const int axis = a - (kAxes - rank);
    problem.axes[a] = axis < 0
                          ? cpu::resize_axis(cpu::Resizing::nearest, 1, 1, 0, false)
                          : cpu::resize_axis(mode, source.shape[axis + 2], result.shape[axis + 2],
                                             site.real(axis), site.number(1, 0, 1));
  }
  planner.add(site.index, cpu::plan_resize(std::move(problem), planner.settings), {source, result});
  return result;
}

}  // namespace

const StepRule kMap{infer_map, plan_map}, kConvert{infer_convert, plan_convert},
    kLookup{infer_lookup, plan_lookup}, kCount{infer_count, plan_count},
    kResize{infer_resize, plan_resize};

}  // namespace dilconv::engine
