// Runs every op on every device: check the storages, look the job up or make it, run it.
#pragma once

#include "torch/op.h"

namespace dilconv::ops {

std::vector<Tensor> execute(const Op& op, const Values& values);

// Jobs are remembered up to a fixed number, after which the oldest go. Setting it drops them all.
constexpr std::size_t kJobCapacity = 1536;
void set_job_capacity(std::size_t capacity);
std::size_t remembered_jobs();

}  // namespace dilconv::ops
