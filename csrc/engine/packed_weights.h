// The packed forms of one weight. Whoever froze the weight owns them, and drops them if it changes.
#pragma once

#include <deque>
#include <memory>

#include "core/plan.h"

namespace dilconv::engine {

// What all packings of a weight may take together without a share of kSharedPackingBytes.
std::size_t own_packing_bytes(std::size_t weight_bytes);
// What a model's weights may take beyond that, all together.
constexpr std::size_t kSharedPackingBytes = 64 << 20;

// Shares `shared` bytes out where it saves the most time. `offers` has each weight's plans, and
// `own` its own_packing_bytes. Returns how many bytes each weight may pack into.
std::vector<std::size_t> share_packing_bytes(const std::vector<std::vector<Plan>>& offers,
                                             std::vector<std::size_t> own, std::size_t shared);

// Threads may share one.
class PackedWeights {
 public:
  PackedWeights();
  ~PackedWeights();
  PackedWeights(const PackedWeights&) = delete;

  // Calls `pack` on new memory unless this packing is at hand. Older ones then make room, until all
  // take at most `budget`.
  std::shared_ptr<void> get(const WeightPacking& packing, std::size_t budget,
                            const std::function<void(void*)>& pack);

  // Over all that exist. Those that are emptied pack again when they are next asked.
  static void empty_all();
  static std::size_t total_bytes();

  // What a model has allowed it beyond own_packing_bytes, for other models of the weight to go by.
  std::size_t granted = 0;

 private:
  struct Packed {
    std::string layout;
    std::size_t bytes;
    std::shared_ptr<void> memory;
  };
  std::size_t bytes() const;

  std::deque<Packed> packings_;  // oldest first
};

}  // namespace dilconv::engine
