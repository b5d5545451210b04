// Everything about a call that its shapes and conditions determine, so that a repeated call only
// allocates and runs.
#pragma once

#include "torch/choice.h"
#include "torch/op.h"

namespace dilconv::ops {

// Immutable once made, so threads may share one.
class Job {
 public:
  // Validates and chooses.
  Job(const Op& op, const Values& values, const Conditions& conditions);

  const Choice& choice() const { return choice_; }
  std::vector<Tensor> run(const Values& values, const Options& options) const;

 private:
  struct Input {
    int position, buffer;
    std::optional<Allocation> copy;  // if the plan cannot read the argument as it is
    std::optional<Plan> copier{};    // where our kernels make that copy faster than torch's
  };
  struct Output {
    int result, buffer;
    std::optional<Allocation> staged;  // if the plan cannot write the result's strides
    int empty_position;
    double empty_value;
  };

  void lay_out(const Work& work, const Values& values, const Conditions& conditions);
  Tensor copy_of(const Tensor& tensor, const Input& input) const;
  // With `out`, the first result is written there.
  std::vector<Tensor> allocate_results(const Options& options, const Tensor* out = nullptr) const;
  std::vector<Tensor> compute(const Plan* plan, const Values& values, const Options& options,
                              const Tensor* out = nullptr) const;
  std::vector<Tensor> compute_empty(const Values& values, const Options& options) const;
  std::vector<Tensor> compute_with_vendor(const Values& values) const;

  const Op& op_;
  Device device_;
  const Backend* backend_ = nullptr;
  bool empty_ = false;
  std::vector<Allocation> results_;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  std::optional<Tensor> divisors_;
  std::optional<std::size_t> packing_budget_;
  Choice choice_;
};

// The arguments as validation takes them.
Arguments arguments_of(const Op& op, const Values& values);

}  // namespace dilconv::ops
