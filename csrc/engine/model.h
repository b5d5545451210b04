// A Program with its constants. Any number of threads may run one at once.
#pragma once

#include <list>

#include "engine/schedule.h"

namespace dilconv::engine {

class Model {
 public:
  // What each constant holds. Its owner keeps the values as they are for as long as the model
  // lives.
  struct Weight {
    const void* data;
    std::shared_ptr<PackedWeights> packed;
  };

  // `shared_packing_bytes` is this model's part of kSharedPackingBytes.
  Model(Program program, std::size_t shared_packing_bytes);
  // The same model with other constants. The two share their schedules.
  Model with(const std::vector<Weight>& weights) const;

  const Program& program() const { return shared_->program; }
  // The last few are kept. Throws ArgumentError unless the model takes these inputs.
  std::shared_ptr<const Schedule> schedule(std::span<const View> inputs, const Conditions&) const;
  std::size_t schedules() const;

  // `memory` has schedule.bytes(), aligned as a workspace is. If `seconds` is given, it gets the
  // time of each call.
  void run(const Schedule&, std::span<const void* const> inputs, std::span<void* const> outputs,
           void* memory, ParallelFor, std::vector<double>* seconds = nullptr) const;

 private:
  struct Remembered {
    std::vector<View> inputs;
    Conditions conditions;
    std::shared_ptr<const Schedule> schedule;
  };
  struct Shared {
    Program program;
    PackingBudgets budgets;
    std::list<Remembered> schedules{};  // the latest first
  };

  std::shared_ptr<Shared> shared_;
  std::vector<const void*> constants_;
  std::vector<std::shared_ptr<PackedWeights>> packed_;
};

}  // namespace dilconv::engine
