// The Python face of problems and plans, the same in every back end's library.
//
// Tensors cross as addresses, so no library depends on the layout of a torch class. The Python
// package validates a call before it describes it here.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "core/conv_problem.h"
#include "core/plan.h"

namespace dilconv::bindings {

namespace py = pybind11;

// The position of `name` in `names`, which lists an enum in order.
template <class Enum>
Enum parse(const std::string& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw py::value_error("unknown name '" + name + "'");
  return static_cast<Enum>(found - names.begin());
}

inline DType parse_dtype(const std::string& name) {
  return parse<DType>(name, {"float32", "float64", "bfloat16", "float16", "int8", "uint8", "int16",
                             "int32", "int64", "bool"});
}

inline Activation parse_activation(const std::string& name) {
  return parse<Activation>(name, {"none", "relu", "relu6", "leaky_relu", "elu", "gelu", "silu",
                                  "hardswish", "sigmoid", "tanh"});
}

inline const std::initializer_list<const char*> kIsaNames = {"generic", "avx2", "avx512", "neon"};

// Where the last `rank` of the three axes start.
inline int first_axis(std::size_t rank) {
  if (rank < 1 || rank > kAxes) throw py::value_error("expected 1 to 3 spatial axes");
  return kAxes - static_cast<int>(rank);
}

// From Tensor.stride(). One entry too many marks NCHW_VECT_C; none marks an absent tensor.
inline Strides to_strides(const std::vector<Index>& values, int rank) {
  Strides strides;
  if (values.empty()) return strides;
  strides.batch = values.at(0);
  strides.channel = values.at(1);
  for (int a = 0; a < rank; ++a) strides.spatial[kAxes - rank + a] = values.at(2 + a);
  strides.quads = static_cast<int>(values.size()) == rank + 3;
  return strides;
}

inline Buffers to_buffers(const py::tuple& addresses) {
  Buffers buffers{};
  for (std::size_t i = 0; i < addresses.size(); ++i) {
    buffers.set(i, reinterpret_cast<void*>(addresses[i].cast<std::uintptr_t>()));
  }
  return buffers;
}

// Defines Settings and Plan. Each library adds its own Plan.run.
inline py::class_<Plan> bind_plans(py::module_& module) {
  using namespace py::literals;
  py::class_<Settings>(module, "Settings", py::module_local())
      .def(py::init([](bool every_variant, bool winograd, int threads, const std::string& isa,
                       bool dot_products, bool tf32, int multiprocessors) {
             return Settings{
                 every_variant, winograd, false,          threads, parse<Isa>(isa, kIsaNames),
                 dot_products,  tf32,     multiprocessors};
           }),
           py::kw_only(), "every_variant"_a = false, "winograd"_a = true, "threads"_a = 1,
           "isa"_a = "generic", "dot_products"_a = true, "tf32"_a = false, "multiprocessors"_a = 1);
  return py::class_<Plan>(module, "Plan", py::module_local())
      .def_readonly("algorithm", &Plan::algorithm)
      .def_readonly("variant", &Plan::variant)
      .def_readonly("refusal", &Plan::refusal)
      .def_readonly("cost", &Plan::cost)
      .def_readonly("workspace", &Plan::workspace);
}

template <class Problem>
using Planner = std::vector<Plan> (*)(const Problem&, const Settings&);

inline void bind_conv(py::module_& module, Planner<ConvProblem> plan_conv,
                      Planner<EpilogueGradProblem> plan_epilogue_grad) {
  using namespace py::literals;
  using Sizes = std::vector<Index>;
  module.def(
      "plan_conv",
      [=](const Settings& settings, const std::string& pass, const std::string& dtype, Index batch,
          Index groups, Index in_channels, Index out_channels,
          const std::vector<std::array<Index, 6>>& axes, const Sizes& input, const Sizes& weight,
          const Sizes& output, const Sizes& side, const std::string& activation,
          double negative_slope, double conv_scale, double side_scale) {
        ConvProblem problem;
        problem.pass = parse<Pass>(pass, {"forward", "input_grad", "weight_grad"});
        problem.dtype = parse_dtype(dtype);
        problem.rank = static_cast<int>(axes.size());
        problem.batch = batch;
        problem.groups = groups;
        problem.in_channels = in_channels;
        problem.out_channels = out_channels;
        Axis* axis = problem.axes + first_axis(axes.size());
        for (const auto& a : axes) *axis++ = {a[0], a[1], a[2], a[3], a[4], a[5]};
        problem.input = to_strides(input, problem.rank);
        problem.weight = to_strides(weight, problem.rank);
        problem.output = to_strides(output, problem.rank);
        problem.side = to_strides(side, problem.rank);
        problem.epilogue = {parse_activation(activation), negative_slope, conv_scale, side_scale};
        return plan_conv(problem, settings);
      },
      "Channels are per group. Each axis is (input, output, taps, stride, dilation, pad before).",
      "settings"_a, "pass_name"_a, "dtype"_a, "batch"_a, "groups"_a, "in_channels"_a,
      "out_channels"_a, "axes"_a, "input_strides"_a, "weight_strides"_a, "output_strides"_a,
      "side_strides"_a = Sizes{}, "activation"_a = "none", "negative_slope"_a = 0.0,
      "conv_scale"_a = 1.0, "side_scale"_a = 1.0);
  module.def(
      "plan_epilogue_grad",
      [=](const Settings& settings, const std::string& dtype, const Sizes& shape, const Sizes& grad,
          const Sizes& saved, const Sizes& result, const std::string& activation,
          double negative_slope) {
        EpilogueGradProblem problem;
        const int first = first_axis(shape.size() - 2);
        problem.dtype = parse_dtype(dtype);
        problem.batch = shape[0];
        problem.channels = shape[1];
        std::copy(shape.begin() + 2, shape.end(), problem.size + first);
        problem.grad = to_strides(grad, kAxes - first);
        problem.saved = to_strides(saved, kAxes - first);
        problem.result = to_strides(result, kAxes - first);
        problem.activation = parse_activation(activation);
        problem.negative_slope = negative_slope;
        return plan_epilogue_grad(problem, settings);
      },
      "settings"_a, "dtype"_a, "shape"_a, "grad_strides"_a, "saved_strides"_a = Sizes{},
      "result_strides"_a = Sizes{}, "activation"_a = "none", "negative_slope"_a = 0.0);
}

}  // namespace dilconv::bindings
