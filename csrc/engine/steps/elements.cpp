// Steps that make each element by itself: conversions, look-ups and resizing.
#include <numeric>

#include "engine/planner.h"

namespace dilconv::engine {
namespace {

constexpr Index kLongestResizedAxis = 1 << 24;  // a float counts no further

Type infer_convert(const Site& site) {
  const auto dtype = static_cast<DType>(site.number(0, 0, static_cast<Index>(DType::boolean)));
  site.require(!is_half(dtype) && !is_half(site.type(0).dtype), "it takes no half type");
  return {dtype, site.type(0).shape};
}

View plan_convert(const Site& site) {
  const View result = site.planner.place(site, site.view(0).order());
  site.planner.copy(site.index, site.view(0), result);
  return result;
}

bool lookup_wraps(const Site& site) { return !site.step.numbers.empty() && site.number(0, 0, 1); }

Type infer_lookup(const Site& site) {
  lookup_wraps(site);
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
                               lookup_wraps(site), planner.settings),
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

// Whether it is the gradient of the resizing that goes the other way.
bool is_transposed(const Site& site) {
  return site.step.numbers.size() > 2 && site.number(2, 0, 1);
}

Type infer_resize(const Site& site) {
  mode_of(site), site.number(1, 0, 1), is_transposed(site);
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
    const auto between = [&](const View& from, const View& to) {
      return cpu::resize_axis(mode, from.shape[axis + 2], to.shape[axis + 2], site.real(axis),
                              site.number(1, 0, 1));
    };
    problem.axes[a] = axis < 0 ? cpu::resize_axis(cpu::Resizing::nearest, 1, 1, 0, false)
                      : is_transposed(site)
                          ? between(result, source).transposed(result.shape[axis + 2])
                          : between(source, result);
  }
  planner.add(site.index, cpu::plan_resize(std::move(problem), planner.settings), {source, result});
  return result;
}

}  // namespace

const StepRule kConvert{infer_convert, plan_convert}, kLookup{infer_lookup, plan_lookup},
    kCount{infer_count, plan_count}, kResize{infer_resize, plan_resize};

}  // namespace dilconv::engine
