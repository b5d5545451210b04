// dilconv._cuda: the CUDA back end. The caller makes the tensors' device current.
#include "cuda/conv/backend.h"
#include "cuda/window/backend.h"
#include "torch/problems.h"
#include "torch/window_problems.h"

namespace dilconv::bindings {
namespace {

void run(const Plan& plan, const py::tuple& addresses, std::uintptr_t workspace,
         std::uintptr_t stream) {
  const Buffers buffers = to_buffers(addresses);
  // A launch blocks while the device's queue is full.
  const py::gil_scoped_release unlocked;
  plan.run(buffers, {reinterpret_cast<void*>(workspace), nullptr, reinterpret_cast<void*>(stream)});
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  using namespace py::literals;
  bind_plans(module).def("run", &run, "addresses"_a, "workspace_address"_a, "stream"_a);
  bind_conv(module, cuda::plan_conv, cuda::plan_epilogue_grad);
  bind_windows(module, cuda::plan_window, cuda::plan_scatter, cuda::plan_scan);
}

}  // namespace dilconv::bindings
