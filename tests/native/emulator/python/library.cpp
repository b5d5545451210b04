// Registers the CUDA back end, built against the emulator, as the one for CPU tensors.
#include <cstring>

#include "cuda/conv/backend.h"
#include "cuda/window/backend.h"
#include "torch/backend.h"

namespace dilconv::ops {
namespace {

class EmulatedBackend : public Backend {
 public:
  EmulatedBackend()
      : Backend({cuda::plan_conv, cuda::plan_epilogue_grad, cuda::plan_window, cuda::plan_scatter,
                 cuda::plan_scan}) {
    register_backend(aoti_torch_device_type_cpu(), this);
  }

  void run(const Step& step, std::size_t workspace, const Buffers& buffers, Device) const override {
    struct alignas(kWorkspaceAlignment) Block {
      char bytes[kWorkspaceAlignment];
    };
    std::vector<Block> memory(workspace / sizeof(Block) + 1);
    std::memset(memory.data(), 0xff, workspace);  // NaN in every float type
    step(buffers, {memory.data()});
  }

 private:
  void describe(Device, Settings& settings) const override { settings.multiprocessors = 2; }
};

[[maybe_unused]] const Backend* const kRegistered = new EmulatedBackend;

}  // namespace
}  // namespace dilconv::ops
