#include "core/validation/window_work.h"

#include "core/validation/checks.h"

namespace dilconv {
namespace {

struct PlannedAxis {
  WindowAxis axis;
  bool indexed = false;
  Tally tally{};
};

bool is_batch(const WindowAxis& axis) {
  return axis.taps == 1 && axis.stride == 1 && axis.base == 1 && axis.pad == 0 &&
         axis.input == axis.output;
}

bool can_merge(const PlannedAxis& a, const PlannedAxis& b) {
  const auto fields = [](const Tally& t) {
    return std::tuple(t.origin, t.stride, t.dilation, t.taps, t.limit);
  };
  return is_batch(a.axis) && is_batch(b.axis) && a.indexed == b.indexed &&
         fields(a.tally) == fields(b.tally);
}

// Merges neighbours that have no window, and drops those of size 1. Leaves at least one axis.
std::vector<PlannedAxis> collapsed(const std::vector<PlannedAxis>& axes) {
  std::vector<PlannedAxis> merged;
  for (const PlannedAxis& next : axes) {
    if (is_batch(next.axis) && next.axis.input == 1) continue;
    if (!merged.empty() && can_merge(merged.back(), next)) {
      WindowAxis& last = merged.back().axis;
      last.output = last.input *= next.axis.input;
    } else {
      merged.push_back(next);
    }
  }
  if (merged.empty()) merged.emplace_back();
  return merged;
}

// Such as " k3x3 d2x2", leaving out what has its default on every axis.
std::string window_text(const Window& window) {
  std::string words;
  for (const auto& [letter, field] :
       {std::pair{" k", &WindowSizes::taps}, std::pair{" s", &WindowSizes::stride},
        std::pair{" d", &WindowSizes::dilation}, std::pair{" b", &WindowSizes::base},
        std::pair{" p", &WindowSizes::pad}}) {
    Sizes each;
    for (const WindowSizes& axis : window) each.push_back(axis.*field);
    if (each != Sizes(each.size(), WindowSizes{}.*field)) words += sentence(letter, crossed(each));
  }
  return words;
}

Work new_work(const std::string& op, const TensorInfo& tensor, const Sizes& result_shape,
              bool channels_last, const std::string& details) {
  return {op,
          sentence(tensor.dtype, " ", tensor.ndim() ? crossed(tensor.shape) : "scalar",
                   channels_last ? " channels-last" : "", details),
          has_zero(tensor.shape) || has_zero(result_shape)};
}

// Indices count through adjacent axes, which in channels-last means all of space.
bool can_index_channels_last(std::size_t ndim, const Window& window) {
  return window.size() + 2 == ndim;
}

Tally tally_of(const WindowSizes& counted) {
  const WindowAxis axis = counted.known();
  return {-axis.pad, axis.stride, axis.dilation, axis.taps, axis.input};
}

void set_divisors(Work& work, const Average& average) {
  work.divisors = {average.factor.value()};
  for (const WindowSizes& axis : average.counted) {
    const Tally tally = tally_of(axis);
    std::vector<Index> extended;
    for (const Index outer : work.divisors) {
      for (Index i = 0; i < axis.output.value(); ++i) extended.push_back(outer * tally.at(i));
    }
    work.divisors = std::move(extended);
    work.divisor_shape.push_back(axis.output);
  }
}

}  // namespace

const Names kReducerNames = {"sum", "prod", "max", "min", "and", "or"};

bool prefers_channels_last(const TensorInfo& tensor) {
  return (tensor.ndim() == 4 || tensor.ndim() == 5) && is_channels_last(tensor);
}

Work Reduction::work(const Arguments& arguments) const {
  const std::size_t ndim = operand.ndim(), leading = ndim - window.size();
  const Sizes shape = result_shape(operand.shape, window);
  Work work = new_work(op, operand, shape, channels_last,
                       sentence(" ", average ? "mean" : reducer, window_text(window)));
  work.torch_has_op = torch_has_op;
  // A 1D result is never channels-last, but when it is much smaller it is the one to copy.
  const bool shrinks_last = ndim == 3 && window.size() == 1 && is_channels_last(operand) &&
                            2 * shape[2] < operand.shape[2] + 1;
  const bool last =
      shrinks_last || (channels_last && (!with_indices || can_index_channels_last(ndim, window)));
  const DimOrder order = memory_order(ndim, last);
  const TensorInfo* init = arguments.optional<TensorInfo>("init");
  work.inputs.push_back({argument, kWindowOperand, densely(operand, order)});
  if (init) work.inputs.push_back({"init", kWindowInit, *init});
  work.outputs.push_back({0, kWindowResult, dense_strides(shape, order), init ? "init" : ""});
  if (with_indices) work.outputs.push_back({1, kWindowIndices, work.outputs[0].strides, "", -1});
  const std::optional<DType> dtype = native_dtype(operand.dtype);
  if (work.empty || !dtype) return work;

  WindowProblem problem;
  problem.dtype = *dtype;
  problem.reducer =
      static_cast<Reducer>(std::ranges::find(kReducerNames, reducer) - kReducerNames.begin());
  if (dtype == DType::boolean && problem.reducer == Reducer::all) problem.reducer = Reducer::min;
  if (dtype == DType::boolean && problem.reducer == Reducer::any) problem.reducer = Reducer::max;
  problem.with_indices = with_indices;
  if (with_indices) {
    problem.indexing = {last ? operand.shape[1].value() : 1,
                        product(drop(operand.shape, leading)).value()};
  }
  const bool divides = average && contains(kFloatNames, operand.dtype);
  if (divides) {
    problem.divide = average->side;
    problem.divisor = static_cast<double>(average->factor.value());
  } else if (average) {
    set_divisors(work, *average);
  }
  std::vector<PlannedAxis> axes;
  for (const std::size_t a : order) {
    if (a < leading) {
      axes.push_back({WindowSizes{operand.shape[a], operand.shape[a]}.known()});
    } else {
      axes.push_back({window[a - leading].known(), with_indices,
                      divides ? tally_of(average->counted[a - leading]) : Tally{}});
    }
  }
  for (const PlannedAxis& planned : collapsed(axes)) {
    problem.axes.push_back(planned.axis);
    problem.tallies.push_back(planned.tally);
  }
  work.problem = problem;
  return work;
}

Work scatter_work(const Arguments& arguments, const Window& window, const Sizes& shape) {
  const auto& values = arguments.get<TensorInfo>("values");
  const auto& indices = arguments.get<TensorInfo>("indices");
  const bool preferred = prefers_channels_last(indices);
  const bool last = preferred && can_index_channels_last(values.ndim(), window);
  const DimOrder order = memory_order(values.ndim(), last);
  Work work = new_work("window_scatter", values, shape, preferred, window_text(window));
  work.inputs = {{"values", kScatterValues, densely(values, order)},
                 {"indices", kScatterIndices, densely(indices, order)}};
  work.outputs = {{0, kScatterResult, dense_strides(shape, order)}};
  if (work.empty) return work;

  const Size leading = product({shape.begin(), shape.end() - window.size()});
  ScatterProblem problem{*native_dtype(values.dtype),
                         (last ? shape[0] : leading).value(),
                         last ? shape[1].value() : 1,
                         {}};
  std::vector<PlannedAxis> axes;
  for (const WindowSizes& axis : window) axes.push_back({axis.known()});
  for (const PlannedAxis& planned : collapsed(axes)) problem.axes.push_back(planned.axis);
  work.problem = problem;
  return work;
}

Work scan_work(const Arguments& arguments, const std::string& terms, Scan scan, int axis) {
  const auto& operand = arguments.get<TensorInfo>(terms);
  const bool recurs = scan == Scan::recurrence, reverse = arguments.get<bool>("reverse");
  const bool exclusive = !recurs && arguments.get<bool>("exclusive");
  const bool last = prefers_channels_last(operand);
  const DimOrder order = memory_order(operand.ndim(), last);
  Work work =
      new_work(recurs ? "linear_recurrence" : "scan", operand, operand.shape, last,
               sentence(" ", Names{"sum", "prod", "recurrence"}[static_cast<int>(scan)], " dim ",
                        Index{axis}, exclusive ? " exclusive" : "", reverse ? " reverse" : ""));
  work.inputs.push_back({terms, kScanOperand, densely(operand, order)});
  if (recurs) work.inputs.push_back({"factors", kScanFactors, densely(operand, order)});
  work.outputs = {{0, kScanResult, dense_strides(operand.shape, order)}};
  const std::optional<DType> dtype = native_dtype(operand.dtype);
  if (work.empty || !dtype) return work;

  ScanProblem problem{*dtype, scan, 1, 1, 1, exclusive, reverse};
  Index* side = &problem.outer;
  for (const int a : order) {
    *(a == axis ? &problem.length : side) *= operand.shape[a].value();
    if (a == axis) side = &problem.inner;
  }
  work.problem = problem;
  return work;
}

}  // namespace dilconv
