// Validation for fake tensors, whose sizes may be torch.SymInt.
#include "core/validation/conv_geometry.h"
#include "core/validation/window_calls.h"
#include "cpu/conv/backend.h"
#include "engine/packed_weights.h"
#include "torch/backend.h"
#include "torch/bindings.h"
#include "torch/op.h"
#include "torch/options.h"

namespace dilconv::bindings {
namespace {

Size to_size(const py::handle& value);
py::object to_python(const Size& size);

struct PythonSymbol : Size::Symbol {
  py::object value;

  explicit PythonSymbol(py::object symbol) : value(std::move(symbol)) {}

  Size apply(Size::Operation operation, const Size& a, const Size& b) const override {
    static constexpr const char* kNames[] = {"add", "sub", "mul", "floordiv"};
    return to_size(call(kNames[static_cast<int>(operation)], a, b));
  }
  bool holds(Size::Relation relation, const Size& a, const Size& b) const override {
    return py::bool_(call(relation == Size::Relation::less ? "lt" : "eq", a, b));
  }
  std::string text() const override { return py::str(value); }

  static py::object call(const char* name, const Size& a, const Size& b) {
    return py::module_::import("operator").attr(name)(to_python(a), to_python(b));
  }
};

Size to_size(const py::handle& value) {
  if (!py::isinstance<py::int_>(value)) {
    return Size(std::make_shared<PythonSymbol>(py::reinterpret_borrow<py::object>(value)));
  }
  int overflow = 0;
  const Index known = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (!overflow) return known;
  // Python's integers have no limit, and a message should show what was given.
  const Index base = Index{1} << 62;
  return to_size(value >> py::int_(62)) * base + to_size(value & py::int_(base - 1));
}

py::object to_python(const Size& size) {
  if (size.symbol()) return static_cast<const PythonSymbol*>(size.symbol())->value;
  return py::int_(py::str(size.text()));
}

Sizes to_sizes(const py::handle& values) {
  Sizes sizes;
  for (const py::handle value : values) sizes.push_back(to_size(value));
  return sizes;
}

py::tuple to_python(const Sizes& sizes) {
  py::list values;
  for (const Size& size : sizes) values.append(to_python(size));
  return py::tuple(values);
}

TensorInfo to_tensor_info(const py::handle& tensor) {
  const auto name = [&](const char* attribute) {
    const std::string full = py::str(tensor.attr(attribute));
    return full.starts_with("torch.") ? full.substr(6) : full;
  };
  const std::string layout = name("layout");
  return {to_sizes(tensor.attr("shape")),
          layout == "strided" ? to_sizes(tensor.attr("stride")()) : Sizes{}, name("dtype"),
          name("device"), layout};
}

Argument to_argument(ops::Parameter::Type type, const py::handle& value) {
  using Type = ops::Parameter::Type;
  if (value.is_none()) return {};
  if (type == Type::tensor) return to_tensor_info(value);
  if (type == Type::integer) return to_size(value);
  if (type == Type::integers) return to_sizes(value);
  if (type == Type::real) return value.cast<double>();
  if (type == Type::boolean) return value.cast<bool>();
  return value.cast<std::string>();
}

// Those past the end of `values` have their defaults, which are all empty.
Arguments to_arguments(const ops::Op& op, const py::tuple& values) {
  Arguments arguments;
  for (std::size_t i = 0; i < std::min(op.signature.parameters.size(), values.size()); ++i) {
    const ops::Parameter& parameter = op.signature.parameters[i];
    arguments[parameter.name] = to_argument(parameter.type, values[i]);
  }
  return arguments;
}

// For calls of conv_chain with known sizes: the packing_bytes of each.
std::vector<std::size_t> share_packing_bytes(const std::vector<py::tuple>& calls) {
  std::vector<std::vector<Plan>> offers;
  std::vector<std::size_t> own;
  const ops::Op& op = ops::find_op("conv_chain");
  const auto options = ops::current_options();
  for (const py::tuple& values : calls) {
    const Arguments arguments = to_arguments(op, values);
    const auto problem = std::get<ConvProblem>(op.validate(arguments).work().problem);
    const Index weights = product(arguments.get<TensorInfo>("weight").shape).value();
    own.push_back(engine::own_packing_bytes(weights * element_size(problem.dtype)));
    offers.push_back(
        cpu::plan_conv(problem, {.frozen = true,
                                 .threads = ops::torch_threads(),
                                 .isa = options->isa,
                                 .caches = options->caches,
                                 .most_packed_bytes = own.back() + engine::kSharedPackingBytes,
                                 .every_packing = true}));
  }
  return engine::share_packing_bytes(offers, own, engine::kSharedPackingBytes);
}

py::list describe(const std::string& name, const std::string& overload, const py::tuple& values,
                  const py::handle& out) {
  const ops::Op& op = ops::find_op(name, overload);
  Arguments arguments = to_arguments(op, values);
  if (!out.is_none()) arguments["out"] = to_tensor_info(out);
  py::list results;
  for (const Result& result : op.validate(arguments).results) {
    results.append(py::make_tuple(result.dtype, to_python(result.shape), result.order));
  }
  return results;
}

ConvGeometry to_geometry(const py::handle& stride, const py::handle& padding,
                         const py::handle& dilation, const py::handle& groups,
                         const std::string& rule, bool transposed, const py::handle& extra) {
  Arguments arguments;
  arguments.insert({{"stride", to_sizes(stride)},
                    {"padding", to_sizes(padding)},
                    {"dilation", to_sizes(dilation)},
                    {"groups", to_size(groups)},
                    {"padding_rule", rule},
                    {"transposed", transposed},
                    {"output_padding", to_sizes(extra)}});
  return ConvGeometry(arguments);
}

}  // namespace

void bind_validation(py::module_& module) {
  module.def("describe", &describe);
  module.def("share_packing_bytes", &share_packing_bytes);
  module.def("reducer_dtypes", &reducer_dtypes);
  py::class_<ConvGeometry>(module, "ConvGeometry", py::module_local())
      .def(py::init(&to_geometry))
      .def("output_size", [](const ConvGeometry& geometry, py::handle input, py::handle kernel) {
        return to_python(geometry.output_size(to_sizes(input), to_sizes(kernel)));
      });
}

}  // namespace dilconv::bindings
