// dilconv._cpu: the CPU back end, on torch's threads.
#include <torch/csrc/stable/ops.h>

#include "cpu/conv/backend.h"
#include "cpu/runtime/arena.h"
#include "cpu/runtime/caches.h"
#include "cpu/runtime/isa.h"
#include "cpu/window/backend.h"
#include "torch/problems.h"
#include "torch/window_problems.h"

namespace dilconv::bindings {
namespace {

void on_torch_threads(int count, const std::function<void(int)>& body) {
  torch::stable::parallel_for(0, count, 1, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) body(static_cast<int>(i));
  });
}

void run(const Plan& plan, const py::tuple& addresses) {
  const Buffers buffers = to_buffers(addresses);
  const py::gil_scoped_release unlocked;
  plan.run(buffers, {cpu::reserve_workspace(plan.workspace), on_torch_threads});
  cpu::finish_with_workspace();
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  using namespace py::literals;
  bind_plans(module).def("run", &run, "addresses"_a);
  const auto plan_conv = [](const ConvProblem& problem, const Settings& given) {
    Settings settings = given;
    settings.caches = cpu::machine_caches();
    return cpu::plan_conv(problem, settings);
  };
  bind_conv(module, plan_conv, cpu::plan_epilogue_grad);
  bind_windows(module, cpu::plan_window, cpu::plan_scatter, cpu::plan_scan);
  module.def(
      "prefer_huge_pages",
      [](std::uintptr_t address, std::size_t bytes) {
        cpu::prefer_huge_pages(reinterpret_cast<void*>(address), bytes);
      },
      "address"_a, "bytes"_a);
  module.def("peak_rate", [](const Settings& settings, const std::string& dtype) {
    return cpu::peak_rate(settings, parse_dtype(dtype), on_torch_threads);
  });
  module.def("available_isas", [] {
    std::vector<std::string> names;
    for (Isa isa : cpu::available_isas()) names.push_back(kIsaNames.begin()[static_cast<int>(isa)]);
    return names;
  });
}

}  // namespace dilconv::bindings
