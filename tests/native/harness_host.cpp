// Runs plans in host memory: the CPU back end's, and the emulated CUDA back end's.
#include <cstdlib>
#include <cstring>
#include <memory>
#include <thread>

#include "harness.h"

namespace dilconv::test {
namespace {

// Alternates real threads with a reversed loop: a plan may count on neither order nor concurrency.
void parallel_for(int count, const std::function<void(int)>& body) {
  static unsigned turn = 0;
  if (turn++ % 5 == 0) {
    std::vector<std::jthread> threads;
    for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
  } else {
    for (int i = count; i-- > 0;) body(i);
  }
}

}  // namespace

void execute(const Plan& plan, const std::vector<Memory>& buffers) {
  void* workspace = nullptr;
  if (posix_memalign(&workspace, kWorkspaceAlignment, plan.workspace) != 0) throw std::bad_alloc();
  const std::unique_ptr<void, void (*)(void*)> owner(workspace, std::free);
  std::memset(workspace, 0xff, plan.workspace);
  Buffers addresses{};
  for (std::size_t i = 0; i < buffers.size(); ++i) addresses.set(i, buffers[i].data);
  plan.run(addresses, {workspace, parallel_for});
}

}  // namespace dilconv::test
