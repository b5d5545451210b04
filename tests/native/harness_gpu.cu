// Runs plans on a GPU.
#include <memory>

#include "cuda/device.cuh"
#include "harness.h"

namespace dilconv::test {
namespace {

using cuda::check;
using DeviceMemory = std::unique_ptr<char, cudaError_t (*)(void*)>;

DeviceMemory allocate_poisoned(std::size_t bytes) {
  char* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  if (bytes > 0) check(cudaMemset(memory, 0xff, bytes));
  return {memory, cudaFree};
}

}  // namespace

void execute(const Plan& plan, const std::vector<Memory>& buffers) {
  std::vector<DeviceMemory> copies;
  Buffers addresses{};
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (!buffers[i].data) continue;
    const std::size_t misalignment = reinterpret_cast<std::uintptr_t>(buffers[i].data) % 16;
    copies.push_back(allocate_poisoned(misalignment + buffers[i].bytes));
    addresses.set(i, copies.back().get() + misalignment);
    check(cudaMemcpy(addresses[i], buffers[i].data, buffers[i].bytes, cudaMemcpyHostToDevice));
  }
  const DeviceMemory workspace = allocate_poisoned(plan.workspace);
  plan.run(addresses, {workspace.get()});
  check(cudaDeviceSynchronize());
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (!buffers[i].data) continue;
    check(cudaMemcpy(buffers[i].data, addresses[i], buffers[i].bytes, cudaMemcpyDeviceToHost));
  }
}

}  // namespace dilconv::test
