// dilconv._native: options, memory, and what tests and benchmarks ask of the executor.
#include "core/validation/checks.h"
#include "cpu/conv/backend.h"
#include "cpu/runtime/arena.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/threads.h"
#include "engine/digest.h"
#include "torch/autotune.h"
#include "torch/backend.h"
#include "torch/bindings.h"
#include "torch/bound.h"
#include "torch/choice.h"
#include "torch/executor.h"
#include "torch/frozen_weights.h"
#include "torch/options.h"

namespace dilconv::bindings {
namespace {

using ops::Options;

const std::string& name_of(Isa isa) { return ops::kIsaNames[static_cast<int>(isa)]; }

void bind_options(py::module_& module) {
  using CacheSizes = std::tuple<Index, Index, Index, int>;
  py::class_<Options>(module, "Options", py::module_local())
      .def(py::init(&ops::options_from_environment))
      .def("parse", &Options::parse)
      .def("leaves_to_vendor", &ops::leaves_to_vendor)
      .def_readwrite("algorithm", &Options::algorithm)
      .def_readwrite("winograd", &Options::winograd)
      .def_readwrite("vendor", &Options::vendor)
      .def_readwrite("autotune", &Options::autotune)
      .def_property(
          "isa", [](const Options& options) { return name_of(options.isa); },
          [](Options& options, const std::string& name) { options.parse("isa", name, "isa"); })
      .def_readwrite("amx_dtypes", &Options::amx_dtypes)
      .def_readwrite("variant", &Options::variant)
      .def_readwrite("strips", &Options::strips)
      .def_readwrite("dot_products", &Options::dot_products)
      .def_property(
          "caches",
          [](const Options& options) {
            const Caches& caches = options.caches;
            return CacheSizes{caches.level1, caches.level2, caches.level3, caches.level3_cores};
          },
          [](Options& options, const CacheSizes& sizes) {
            const auto [level1, level2, level3, cores] = sizes;
            options.caches = {level1, level2, level3, cores, options.caches.is_level3_slow};
          })
      .def_readwrite("libraries", &Options::libraries)
      .def_readwrite("vendor_first", &Options::vendor_first)
      .def_readwrite("poison", &Options::poison)
      .def_readwrite("dry_run", &Options::dry_run);
  module.def("current_options", [] { return Options(*ops::current_options()); });
  module.def("set_options", &ops::set_options);
  module.def("available_isas", [] {
    Names names;
    for (const Isa isa : cpu::available_isas()) names.push_back(name_of(isa));
    return names;
  });
}

void bind_memory(py::module_& module) {
  module.def("release_workspaces", &cpu::release_workspaces);
  module.def("workspace_bytes", &cpu::workspace_bytes);
  module.def("take_packed_weights", [](bool pinned) {
    using Ownership = std::shared_ptr<void>;
    return py::capsule(new Ownership(ops::take_packed_weights(pinned)),
                       [](void* owned) { delete static_cast<Ownership*>(owned); });
  });
  module.def("empty_packed_weights", &engine::PackedWeights::empty_all);
  module.def("packed_weight_bytes", &engine::PackedWeights::total_bytes);
  module.def(
      "digest",
      [](std::uintptr_t address, std::size_t bytes) {
        return engine::digest_of(reinterpret_cast<const void*>(address), bytes);
      },
      py::call_guard<py::gil_scoped_release>());
  module.def("reset_jobs", &ops::set_job_capacity, py::arg("capacity") = ops::kJobCapacity);
  module.def("remembered_jobs", &ops::remembered_jobs);
}

ops::Value to_value(ops::Parameter::Type type, const py::handle& value) {
  using enum ops::Parameter::Type;
  if (value.is_none()) return {};
  if (type == integers) return value.cast<std::vector<Index>>();
  if (type == integer) return value.cast<Index>();
  if (type == real) return value.cast<double>();
  if (type == boolean) return value.cast<bool>();
  return value.cast<std::string>();
}

// Takes each op's name and then the fields of its BoundStep. None if an integer is past 64 bits.
std::optional<Index> bind_steps(
    const std::vector<
        std::tuple<std::string, ops::BoundStep::Slots, ops::BoundStep::Slots, py::tuple>>& given) {
  std::vector<ops::BoundStep> steps;
  for (const auto& [name, reads, writes, arguments] : given) {
    const ops::Op& op = ops::find_op(name);
    ops::Values values;
    try {
      for (std::size_t i = reads.size(); i < op.signature.parameters.size(); ++i) {
        values.push_back(to_value(op.signature.parameters[i].type, arguments[i - reads.size()]));
      }
    } catch (const py::cast_error&) {
      return {};
    }
    steps.push_back({&op, reads, writes, std::move(values)});
  }
  return ops::bind(std::move(steps));
}

void bind_planning(py::module_& module) {
  py::class_<Plan>(module, "Plan", py::module_local())
      .def_readonly("algorithm", &Plan::algorithm)
      .def_readonly("variant", &Plan::variant)
      .def_readonly("refusal", &Plan::refusal)
      .def_readonly("cost", &Plan::cost)
      .def_readonly("workspace", &Plan::workspace);
  // `check` returns the position of a Verdict.
  module.def("race", [](const std::vector<double>& estimates, bool favoured,
                        std::function<int(int)> check, std::function<double(int, int)> seconds) {
    const auto verdict = [&](int i) { return static_cast<ops::Verdict>(check(i)); };
    const ops::Standings standings = ops::race(estimates, favoured, {verdict, seconds});
    py::list outcomes;
    for (const ops::Outcome& outcome : standings.outcomes) {
      outcomes.append(outcome.seconds ? py::cast(*outcome.seconds) : py::cast(outcome.dropped));
    }
    return py::make_tuple(standings.winner, outcomes);
  });
  module.def("start_timing_tasks", &cpu::start_timing_tasks);
  module.def("finish_timing_tasks", [] {
    std::vector<std::tuple<int, Index, double, double>> rounds;
    for (const auto& [workers, tasks, work, longest] : cpu::finish_timing_tasks()) {
      rounds.emplace_back(workers, tasks, work, longest);
    }
    return rounds;
  });
  module.def("peak_rate", [](const std::string& dtype) {
    Settings settings;
    settings.threads = ops::torch_threads();
    settings.isa = ops::current_options()->isa;
    return cpu::peak_rate(settings, native_dtype(dtype).value(), ops::on_torch_threads);
  });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("bind", &bind_steps);
  module.def("unbind", &ops::unbind);
  bind_options(module);
  bind_memory(module);
  bind_planning(module);
  bind_validation(module);
  bind_host(module);
  bind_engine(module);
  bind_file(module);
  bind_stream(module);
}

}  // namespace dilconv::bindings
