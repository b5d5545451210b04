#include "torch/frozen_weights.h"

#include <cstdlib>
#include <deque>

#include "cpu/runtime/arena.h"
#include "torch/host.h"
#include "torch/signature.h"
#include "torch/state_lock.h"

namespace dilconv::ops {
namespace {

// Packing pads channels to whole vectors, which can multiply a small weight many times.
constexpr std::size_t kPaddingAllowance = 64 << 10;

struct Packed {
  std::string layout;
  std::size_t bytes;
  std::shared_ptr<void> memory;
};
using Packings = std::deque<Packed>;  // oldest first
using Key = std::pair<Index, std::uintptr_t>;

std::map<Key, Packings>& store() {
  static auto* const weights = new std::map<Key, Packings>;
  return *weights;
}

std::size_t bytes_of(const Packings& packings) {
  std::size_t total = 0;
  for (const Packed& packed : packings) total += packed.bytes;
  return total;
}

std::shared_ptr<void> allocate(std::size_t bytes) {
  const auto rounded = static_cast<std::size_t>(round_up(bytes, kWorkspaceAlignment));
  void* memory = std::aligned_alloc(kWorkspaceAlignment, rounded);
  if (!memory) throw std::bad_alloc();
  cpu::prefer_huge_pages(memory, rounded);
  return {memory, std::free};
}

// The C interface has no weak references, so the host reports when the weight is freed.
void watch(Index token, const Tensor& weight) {
  static const Signature signature("watch_frozen(Tensor weight, int token) -> ()");
  if (!host().has_ops()) return;
  signature.call("dilconv_host", {weight, token});
  host().raise_op_failure();
}

}  // namespace

std::size_t packing_budget(const Tensor& weight) {
  std::size_t bytes = aoti_torch_dtype_element_size(weight.dtype());
  for (const Index size : weight.shape()) bytes *= size;
  return 2 * bytes + kPaddingAllowance;
}

std::shared_ptr<void> packed_weight(Index token, const Tensor& weight, const WeightPacking& packing,
                                    const std::function<void(void*)>& pack) {
  const Key key(token, reinterpret_cast<std::uintptr_t>(weight.data()));
  bool is_new = false;
  {
    const auto lock = lock_state();
    const auto [entry, inserted] = store().try_emplace(key);
    for (const Packed& packed : entry->second) {
      if (packed.bytes == packing.bytes && packed.layout == packing.layout) return packed.memory;
    }
    is_new = inserted;
  }
  if (is_new) watch(token, weight);
  const std::shared_ptr<void> memory = allocate(packing.bytes);
  pack(memory.get());

  const std::size_t budget = packing_budget(weight);
  const auto lock = lock_state();
  Packings& packings = store()[key];
  std::erase_if(packings, [&](const Packed& packed) { return packed.layout == packing.layout; });
  packings.push_back({packing.layout, packing.bytes, memory});
  while (packings.size() > 1 && bytes_of(packings) > budget) packings.pop_front();
  return memory;
}

void forget_packed_weight(Index token, std::uintptr_t address) {
  const auto lock = lock_state();
  store().erase({token, address});
}

void forget_packed_weights() {
  const auto lock = lock_state();
  for (auto& entry : store()) entry.second.clear();
}

std::size_t packed_weight_bytes() {
  const auto lock = lock_state();
  std::size_t total = 0;
  for (const auto& entry : store()) total += bytes_of(entry.second);
  return total;
}

}  // namespace dilconv::ops
