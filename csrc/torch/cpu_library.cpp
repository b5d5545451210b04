// The CPU back end, on torch's threads.
#include "cpu/conv/backend.h"
#include "cpu/runtime/arena.h"
#include "cpu/steps/steps.h"
#include "cpu/window/backend.h"
#include "torch/backend.h"

namespace dilconv::ops {
namespace {

class CpuBackend : public Backend {
 public:
  CpuBackend()
      : Backend({cpu::plan_conv, cpu::plan_epilogue_grad, cpu::plan_window, cpu::plan_scatter,
                 cpu::plan_scan, cpu::plan_moments}) {
    register_backend(aoti_torch_device_type_cpu(), this);
  }

  void run(const Step& step, std::size_t workspace, const Buffers& buffers, Device) const override {
    step(buffers, {cpu::reserve_workspace(workspace), on_torch_threads});
    cpu::finish_with_workspace();
  }
};

[[maybe_unused]] const Backend* const kRegistered = new CpuBackend;

}  // namespace

void on_torch_threads(int count, const std::function<void(int)>& body) {
  using Body = std::function<void(int)>;
  const auto each = [](Index begin, Index end, void* context) {
    for (Index i = begin; i < end; ++i) (*static_cast<Body*>(context))(static_cast<int>(i));
  };
  require_success(torch_parallel_for(0, count, 1, each, const_cast<Body*>(&body)), "run threads");
}

int torch_threads() {
  std::uint32_t count = 1;
  require_success(torch_get_num_threads(&count), "count its threads");
  return static_cast<int>(count);
}

}  // namespace dilconv::ops
