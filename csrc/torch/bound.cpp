#include "torch/bound.h"

#include <array>
#include <unordered_map>

#include "core/validation/checks.h"
#include "engine/state_lock.h"
#include "torch/executor.h"

namespace dilconv::ops {
namespace {

using Steps = std::shared_ptr<const std::vector<BoundStep>>;

// Never destroyed, since other threads may still run ops while the process exits.
std::unordered_map<Index, Steps>& by_handle() {
  static auto* const bound = new std::unordered_map<Index, Steps>;
  return *bound;
}

Steps steps_of(Index handle) {
  const auto lock = engine::lock_state();
  const auto found = by_handle().find(handle);
  if (found == by_handle().end()) refuse("nothing is bound to handle ", handle);
  return found->second;
}

}  // namespace

Index bind(std::vector<BoundStep> steps) {
  static Index last = 0;
  Steps shared = std::make_shared<std::vector<BoundStep>>(std::move(steps));
  const auto lock = engine::lock_state();
  by_handle()[++last] = std::move(shared);
  return last;
}

void unbind(Index handle) {
  const auto lock = engine::lock_state();
  by_handle().erase(handle);
}

std::vector<Tensor> run_bound(Values arguments, std::size_t results) {
  const Steps steps = steps_of(std::get<Index>(arguments.back()));
  std::array<Value, kSlots> slots;
  std::move(arguments.begin(), arguments.end() - 1, slots.begin());
  for (const BoundStep& step : *steps) {
    arguments.clear();
    arguments.reserve(step.reads.size() + step.arguments.size());
    for (const std::optional<int> slot : step.reads) {
      arguments.push_back(slot ? slots.at(*slot) : Value());
    }
    arguments.insert(arguments.end(), step.arguments.begin(), step.arguments.end());
    std::vector<Tensor> made = execute(*step.op, arguments);
    for (std::size_t i = 0; i < made.size(); ++i) {
      if (const std::optional<int> slot = step.writes.at(i)) slots.at(*slot) = std::move(made[i]);
    }
  }
  std::vector<Tensor> returned(results);
  for (std::size_t i = 0; i < results; ++i) {
    Tensor* written = std::get_if<Tensor>(&slots[kPassedSlots + i]);
    returned[i] = written ? std::move(*written) : Tensor::undefined();
  }
  return returned;
}

}  // namespace dilconv::ops
