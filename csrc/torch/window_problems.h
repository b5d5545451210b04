// The Python face of window reductions and scans, the same in every back end's library.
#pragma once

#include "core/window_problem.h"
#include "torch/problems.h"

namespace dilconv::bindings {

using AxisFields = std::vector<std::array<Index, 7>>;

inline std::vector<WindowAxis> to_window_axes(const AxisFields& fields) {
  if (fields.empty()) throw py::value_error("expected at least one axis");
  std::vector<WindowAxis> axes;
  for (const auto& axis : fields) axes.push_back(std::apply(WindowAxis::make, axis));
  return axes;
}

inline void bind_windows(py::module_& module, Planner<WindowProblem> plan_window,
                         Planner<ScatterProblem> plan_scatter, Planner<ScanProblem> plan_scan) {
  using namespace py::literals;
  module.def(
      "plan_window",
      [=](const Settings& settings, const std::string& dtype, const std::string& reducer,
          const AxisFields& axes, std::optional<std::pair<Index, Index>> indexing,
          const std::string& divide, double divisor,
          const std::vector<std::array<Index, 5>>& tallies) {
        WindowProblem problem;
        problem.dtype = parse_dtype(dtype);
        problem.reducer = parse<Reducer>(reducer, {"sum", "prod", "max", "min", "and", "or"});
        problem.axes = to_window_axes(axes);
        problem.with_indices = indexing.has_value();
        if (indexing) problem.indexing = {indexing->first, indexing->second};
        problem.divide = parse<Divide>(divide, {"nothing", "operand", "result"});
        problem.divisor = divisor;
        for (const auto& t : tallies) problem.tallies.push_back({t[0], t[1], t[2], t[3], t[4]});
        return plan_window(problem, settings);
      },
      "Each axis is (input, output, taps, stride, dilation, base dilation, pad before), each tally "
      "(origin, stride, dilation, taps, limit), and indexing is (channels, cells).",
      "settings"_a, "dtype"_a, "reducer"_a, "axes"_a, "indexing"_a, "divide"_a, "divisor"_a,
      "tallies"_a);
  module.def(
      "plan_scatter",
      [=](const Settings& settings, const std::string& dtype, Index batch, Index channels,
          const AxisFields& axes) {
        return plan_scatter({parse_dtype(dtype), batch, channels, to_window_axes(axes)}, settings);
      },
      "settings"_a, "dtype"_a, "batch"_a, "channels"_a, "axes"_a);
  module.def(
      "plan_scan",
      [=](const Settings& settings, const std::string& dtype, const std::string& scan, Index outer,
          Index length, Index inner, bool exclusive, bool reverse) {
        return plan_scan({parse_dtype(dtype), parse<Scan>(scan, {"sum", "prod", "recurrence"}),
                          outer, length, inner, exclusive, reverse},
                         settings);
      },
      "settings"_a, "dtype"_a, "scan"_a, "outer"_a, "length"_a, "inner"_a, "exclusive"_a,
      "reverse"_a);
}

}  // namespace dilconv::bindings
