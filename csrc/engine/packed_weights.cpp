#include "engine/packed_weights.h"

#include <cmath>
#include <cstdlib>
#include <unordered_set>

#include "cpu/runtime/arena.h"
#include "engine/state_lock.h"

namespace dilconv::engine {
namespace {

// Packing pads channels to whole vectors, which can multiply a small weight many times.
constexpr std::size_t kPaddingAllowance = 64 << 10;
// Memory is not worth spending for less than this share of a layer's time.
constexpr double kLeastSaving = 0.03;

// Never destroyed, since other threads may still run while the process exits.
std::unordered_set<PackedWeights*>& living() {
  static auto* const all = new std::unordered_set<PackedWeights*>;
  return *all;
}

std::shared_ptr<void> allocate(std::size_t bytes) {
  const auto rounded = static_cast<std::size_t>(round_up(bytes, kWorkspaceAlignment));
  void* memory = std::aligned_alloc(kWorkspaceAlignment, rounded);
  if (!memory) throw std::bad_alloc();
  cpu::prefer_huge_pages(memory, rounded);
  return {memory, std::free};
}

double least_cost(const std::vector<Plan>& plans, std::size_t most_bytes) {
  double least = HUGE_VAL;
  for (const Plan& plan : plans) {
    if (plan.refusal.empty() && plan.packing.bytes <= most_bytes)
      least = std::min(least, plan.cost);
  }
  return least;
}

}  // namespace

std::size_t own_packing_bytes(std::size_t weight_bytes) {
  return 2 * weight_bytes + kPaddingAllowance;
}

std::vector<std::size_t> share_packing_bytes(const std::vector<std::vector<Plan>>& offers,
                                             std::vector<std::size_t> allowed, std::size_t left) {
  for (;;) {
    double best_rate = 0;
    std::size_t best = 0, best_bytes = 0;
    for (std::size_t i = 0; i < offers.size(); ++i) {
      const double cost = least_cost(offers[i], allowed[i]);
      for (const Plan& plan : offers[i]) {
        const std::size_t bytes = plan.packing.bytes;
        if (bytes <= allowed[i] || bytes - allowed[i] > left) continue;
        const double rate = (cost - plan.cost) / (bytes - allowed[i]);
        if (plan.cost > (1 - kLeastSaving) * cost || rate <= best_rate) continue;
        best_rate = rate, best = i, best_bytes = bytes;
      }
    }
    if (best_rate == 0) return allowed;
    left -= best_bytes - allowed[best];
    allowed[best] = best_bytes;
  }
}

PackedWeights::PackedWeights() {
  const auto lock = lock_state();
  living().insert(this);
}

PackedWeights::~PackedWeights() {
  const auto lock = lock_state();
  living().erase(this);
}

std::shared_ptr<void> PackedWeights::get(const WeightPacking& packing, std::size_t budget,
                                         const std::function<void(void*)>& pack) {
  const auto is_wanted = [&](const Packed& packed) {
    return packed.bytes == packing.bytes && packed.layout == packing.layout;
  };
  {
    const auto lock = lock_state();
    const auto found = std::ranges::find_if(packings_, is_wanted);
    if (found != packings_.end()) return found->memory;
  }
  const std::shared_ptr<void> memory = allocate(packing.bytes);
  pack(memory.get());

  const auto lock = lock_state();
  std::erase_if(packings_, is_wanted);
  packings_.push_back({packing.layout, packing.bytes, memory});
  while (packings_.size() > 1 && bytes() > budget) packings_.pop_front();
  return memory;
}

std::size_t PackedWeights::bytes() const {
  std::size_t total = 0;
  for (const Packed& packed : packings_) total += packed.bytes;
  return total;
}

void PackedWeights::empty_all() {
  const auto lock = lock_state();
  for (PackedWeights* each : living()) each->packings_.clear();
}

std::size_t PackedWeights::total_bytes() {
  const auto lock = lock_state();
  std::size_t total = 0;
  for (const PackedWeights* each : living()) total += each->bytes();
  return total;
}

}  // namespace dilconv::engine
