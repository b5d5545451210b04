#include "core/validation/window_calls.h"

#include "core/validation/checks.h"
#include "core/validation/window_work.h"

namespace dilconv {
namespace {

const Names kIntegers = {"int8", "uint8", "int16", "int32", "int64"};
const Names kComplex = {"complex64", "complex128"};

Names operator+(Names first, const Names& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void require_dtype(const std::string& what, const TensorInfo& tensor, const Names& allowed) {
  if (!contains(allowed, tensor.dtype)) {
    refuse(what, " does not take ", tensor.dtype, ", only ", joined(allowed, ", "));
  }
}

void require_known(const std::string& reducer, const Names& known) {
  if (!contains(known, reducer)) {
    refuse("reducer must be one of ", joined(known, ", "), ", got ", quoted(reducer));
  }
}

const std::string& checked_reducer(const Arguments& arguments, const TensorInfo& tensor,
                                   const Names& known) {
  const auto& reducer = arguments.get<std::string>("reducer");
  require_known(reducer, known);
  require_dtype(sentence("reducer ", quoted(reducer)), tensor, reducer_dtypes(reducer));
  return reducer;
}

void require_alike(const Arguments& arguments, const std::string& name, const Sizes& shape,
                   const std::string& dtype, const std::string& device) {
  const auto& tensor = arguments.get<TensorInfo>(name);
  if (tensor.shape != shape || tensor.dtype != dtype || tensor.device != device) {
    refuse(name, " must have shape ", shape, " and be torch.", dtype, " on ", device, ", got ",
           tensor.shape, ", torch.", tensor.dtype, " and ", tensor.device);
  }
}

// The tensor must hold one value for each window over `input_size`.
void require_outputs(const Arguments& arguments, const std::string& name, const Window& window) {
  const Sizes &shape = arguments.get<TensorInfo>(name).shape,
              &input_size = arguments.get<Sizes>("input_size");
  const Sizes outputs = result_shape(input_size, window);
  if (input_size.size() != window.size() || shape.size() < window.size() ||
      drop(shape, shape.size() - window.size()) != outputs) {
    refuse("input_size ", list_text(input_size), " needs one entry for each of ",
           std::ssize(window), " windowed axes, and ", name, " a shape that ends in ", outputs,
           ", got ", shape);
  }
  require_at_least("input_size", input_size, 0);
  require_below_limit(
      "the result's element count",
      {product({shape.begin(), shape.end() - window.size()}) * product(input_size)});
}

Description described(const Reduction& call, const Arguments& arguments) {
  const Sizes shape = result_shape(call.operand.shape, call.window);
  const DimOrder order = memory_order(shape.size(), call.channels_last);
  std::vector<Result> results{{call.operand.dtype, shape, order}};
  if (call.with_indices) results.push_back({"int64", shape, order});
  return {results, [call, &arguments] { return call.work(arguments); }};
}

Description describe_window(const Arguments& arguments, const std::string& op, bool with_indices) {
  const auto& operand = arguments.get<TensorInfo>("operand");
  const std::string& reducer =
      checked_reducer(arguments, operand, with_indices ? Names{"max", "min"} : kReducerNames);
  require_alike(arguments, "init", {}, operand.dtype, operand.device);
  return described({op, "operand", reducer, operand, window_of(operand.shape, arguments),
                    prefers_channels_last(operand), with_indices},
                   arguments);
}

// Torch pads a pool by at most half its kernel, and dilates only a maximum.
bool torch_has_pool(const Window& window, bool average) {
  return std::ranges::all_of(window, [&](const WindowSizes& axis) {
    if (axis.taps.symbol() || axis.pad.symbol()) return false;  // matters to real calls only
    return !(2 * axis.pad > axis.taps) && (!average || axis.dilation == 1);
  });
}

Description describe_maximum(const Arguments& arguments, const std::string& op, bool with_indices) {
  const auto& input = arguments.get<TensorInfo>("input");
  require_dtype("max_pool", input, kFloatNames + kIntegers);
  const Window window = pool_of(input.shape, arguments);
  return described({op,
                    "input",
                    "max",
                    input,
                    window,
                    prefers_channels_last(input),
                    with_indices,
                    {},
                    torch_has_pool(window, false)},
                   arguments);
}

Average average_of(const Arguments& arguments, Divide side, Window window) {
  const Size* divisor = arguments.optional<Size>("divisor_override");
  if (divisor && *divisor == 0) refuse("divisor_override must not be 0");
  for (WindowSizes& axis : window) {
    if (divisor) {
      axis = {axis.output, axis.output};
    } else if (arguments.get<bool>("count_include_pad")) {
      axis.input = axis.input + 2 * axis.pad;
      axis.pad = 0;
    }
  }
  return {side, divisor ? *divisor : 1, window};
}

Description describe_running(const Arguments& arguments, const std::string& terms, Scan scan) {
  const auto& operand = arguments.get<TensorInfo>(terms);
  const Index dim = arguments.get<Size>("dim").value(), ndim = std::ssize(operand.shape);
  const Index count = std::max<Index>(ndim, 1);
  if (dim < -count || dim >= count) {
    throw AxisError(sentence("dim must be from ", -count, " to ", count - 1, " for ", ndim,
                             " axes, got ", dim));
  }
  const int axis = static_cast<int>((dim + count) % count);
  return {{{operand.dtype, operand.shape, memory_order(ndim, prefers_channels_last(operand))}},
          [=, &arguments] { return scan_work(arguments, terms, scan, axis); }};
}

}  // namespace

Names reducer_dtypes(const std::string& reducer) {
  require_known(reducer, kReducerNames);
  if (reducer == "sum" || reducer == "prod") return kFloatNames + kIntegers + kComplex;
  const bool bitwise = reducer == "and" || reducer == "or";
  return (bitwise ? Names{} : kFloatNames) + kIntegers + Names{"bool"};
}

Description describe_reduce_window(const Arguments& arguments) {
  return describe_window(arguments, "reduce_window", false);
}

Description describe_reduce_window_with_indices(const Arguments& arguments) {
  return describe_window(arguments, "reduce_window_with_indices", true);
}

Description describe_max_pool(const Arguments& arguments) {
  return describe_maximum(arguments, "max_pool", false);
}

Description describe_max_pool_with_indices(const Arguments& arguments) {
  return describe_maximum(arguments, "max_pool_with_indices", true);
}

Description describe_avg_pool(const Arguments& arguments) {
  const auto& input = arguments.get<TensorInfo>("input");
  require_dtype("avg_pool", input, kFloatNames + Names{"int64"});
  const Window window = pool_of(input.shape, arguments);
  return described({"avg_pool", "input", "sum", input, window, prefers_channels_last(input), false,
                    average_of(arguments, Divide::result, window), torch_has_pool(window, true)},
                   arguments);
}

Description describe_avg_pool_backward(const Arguments& arguments) {
  const auto& grad = arguments.get<TensorInfo>("grad");
  require_dtype("avg_pool_backward", grad, kFloatNames);
  const Window window = pool_of(arguments.get<Sizes>("input_size"), arguments);
  require_outputs(arguments, "grad", window);
  Window transposed;
  for (const WindowSizes& axis : window) transposed.push_back(axis.transposed());
  const bool last = arguments.get<bool>("channels_last") && (grad.ndim() == 4 || grad.ndim() == 5);
  return described({"avg_pool_backward", "grad", "sum", grad, transposed, last, false,
                    average_of(arguments, Divide::operand, window), torch_has_pool(window, true)},
                   arguments);
}

Description describe_window_scatter(const Arguments& arguments) {
  const auto& values = arguments.get<TensorInfo>("values");
  const auto& input_size = arguments.get<Sizes>("input_size");
  require_dtype("window_scatter", values, kFloatNames);
  require_alike(arguments, "indices", values.shape, "int64", values.device);
  const Window window = window_of(input_size, arguments);
  require_outputs(arguments, "values", window);
  const Sizes shape =
      concatenated({values.shape.begin(), values.shape.end() - window.size()}, input_size);
  const bool last = prefers_channels_last(arguments.get<TensorInfo>("indices"));
  return {{{values.dtype, shape, memory_order(shape.size(), last)}},
          [=, &arguments] { return scatter_work(arguments, window, shape); }};
}

Description describe_scan(const Arguments& arguments) {
  const std::string& reducer =
      checked_reducer(arguments, arguments.get<TensorInfo>("input"), {"sum", "prod"});
  return describe_running(arguments, "input", reducer == "sum" ? Scan::sum : Scan::prod);
}

Description describe_linear_recurrence(const Arguments& arguments) {
  const auto& terms = arguments.get<TensorInfo>("terms");
  require_dtype("linear_recurrence", terms, kFloatNames + kComplex);
  require_alike(arguments, "factors", terms.shape, terms.dtype, terms.device);
  return describe_running(arguments, "terms", Scan::recurrence);
}

}  // namespace dilconv
