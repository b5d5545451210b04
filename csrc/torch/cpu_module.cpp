// dilconv._cpu: the CPU back end, on torch's threads.
#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <cstdlib>
#include <memory>

#include "cpu/conv/backend.h"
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

constexpr std::uintptr_t kHugePage = 2 << 20;

// Faulting fresh memory in 4 KiB at a time can cost more than the convolution that fills it.
void prefer_huge_pages([[maybe_unused]] std::uintptr_t address,
                       [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  const std::uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// A calling thread's workspace, kept between calls so that its pages stay mapped.
class Arena {
 public:
  void* reserve(std::size_t bytes) {
    if (bytes > capacity_) {
      release();
      const auto rounded = static_cast<std::size_t>(round_up(bytes, kHugePage));
      memory_.reset(std::aligned_alloc(kHugePage, rounded));
      if (!memory_) throw std::bad_alloc();
      capacity_ = rounded;
      prefer_huge_pages(reinterpret_cast<std::uintptr_t>(memory_.get()), rounded);
    }
    return memory_.get();
  }

  void trim() {
    if (capacity_ > kMostKept) release();
  }

 private:
  static constexpr std::size_t kMostKept = 128 << 20;

  void release() {
    memory_.reset();
    capacity_ = 0;
  }

  std::unique_ptr<void, void (*)(void*)> memory_{nullptr, std::free};
  std::size_t capacity_ = 0;
};

void run(const Plan& plan, const py::tuple& addresses) {
  const Buffers buffers = to_buffers(addresses);
  const py::gil_scoped_release unlocked;
  thread_local Arena arena;
  plan.run(buffers, {arena.reserve(plan.workspace), on_torch_threads});
  arena.trim();
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  using namespace py::literals;
  bind_plans(module).def("run", &run, "addresses"_a);
  bind_conv(module, cpu::plan_conv, cpu::plan_epilogue_grad);
  bind_windows(module, cpu::plan_window, cpu::plan_scatter, cpu::plan_scan);
  module.def("prefer_huge_pages", &prefer_huge_pages, "address"_a, "bytes"_a);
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
