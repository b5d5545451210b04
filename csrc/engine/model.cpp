#include "engine/model.h"

#include <chrono>

#include "engine/state_lock.h"

namespace dilconv::engine {
namespace {

constexpr std::size_t kMostSchedules = 16;

bool lie_alike(const View& a, const View& b) {
  return a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides;
}

}  // namespace

Model::Model(Program program, std::size_t shared_packing_bytes)
    : shared_(std::make_shared<Shared>(Shared{std::move(program), {shared_packing_bytes}})) {}

Model Model::with(const std::vector<Weight>& weights) const {
  if (weights.size() != program().constants.size())
    refuse("the program has another number of constants");
  Model bound = *this;
  bound.constants_.clear(), bound.packed_.clear();
  for (const auto& [data, packed] : weights)
    bound.constants_.push_back(data), bound.packed_.push_back(packed);
  return bound;
}

std::shared_ptr<const Schedule> Model::schedule(std::span<const View> inputs,
                                                const Conditions& conditions) const {
  std::list<Remembered>& all = shared_->schedules;
  PackingBudgets budgets;
  {
    const auto lock = lock_state();
    const auto found = std::ranges::find_if(all, [&](const Remembered& each) {
      return each.conditions == conditions && std::ranges::equal(each.inputs, inputs, lie_alike);
    });
    if (found != all.end()) {
      all.splice(all.begin(), all, found);
      return found->schedule;
    }
    budgets = shared_->budgets;
    // Another model of the same weights may have packed them already.
    const auto is_granted = [](const auto& packed) { return packed->granted > 0; };
    if (budgets.bytes.empty() && std::ranges::any_of(packed_, is_granted)) {
      for (std::size_t c = 0; c < packed_.size(); ++c) {
        budgets.bytes.push_back(
            std::max(packed_[c]->granted, own_packing_bytes(program().constants[c].bytes())));
      }
    }
  }
  const auto made = std::make_shared<const Schedule>(program(), inputs, conditions, budgets);
  std::list<Remembered> dropped;  // freed after the lock is
  const auto lock = lock_state();
  if (shared_->budgets.bytes.empty()) shared_->budgets = budgets;
  for (std::size_t c = 0; c < packed_.size(); ++c) {
    if (budgets.bytes[c] > own_packing_bytes(program().constants[c].bytes()))
      packed_[c]->granted = budgets.bytes[c];
  }
  all.push_front({{inputs.begin(), inputs.end()}, conditions, made});
  if (all.size() > kMostSchedules) dropped.splice(dropped.end(), all, std::prev(all.end()));
  return made;
}

std::size_t Model::schedules() const {
  const auto lock = lock_state();
  return shared_->schedules.size();
}

void Model::run(const Schedule& schedule, std::span<const void* const> inputs,
                std::span<void* const> outputs, void* memory, ParallelFor parallel,
                std::vector<double>* seconds) const {
  auto* const arena = static_cast<std::byte*>(memory);
  std::vector<std::byte*> storages;
  storages.reserve(inputs.size() + constants_.size() + outputs.size() + schedule.offsets.size());
  const auto add = [&](const void* data) {
    storages.push_back(static_cast<std::byte*>(const_cast<void*>(data)));
  };
  std::ranges::for_each(inputs, add);
  std::ranges::for_each(constants_, add);
  std::ranges::for_each(outputs, add);
  for (const std::size_t offset : schedule.offsets) add(arena + offset);
  const Frame frame{storages, packed_, {arena + schedule.arena_bytes, parallel}};
  using Clock = std::chrono::steady_clock;
  for (const Call& call : schedule.calls) {
    const Clock::time_point start = seconds ? Clock::now() : Clock::time_point();
    call.run(frame);
    if (seconds) seconds->push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
}

}  // namespace dilconv::engine
