// What "implicit_gemm" accepts, and how its operands reach the layout that it reads.
#include "cuda/conv/algorithms.h"
#include "cuda/conv/gemm/main_loop.cuh"
#include "cuda/conv/packing.h"

namespace dilconv::cuda {
namespace {

// With fewer on both sides, nearly all of a tile is empty.
constexpr Index kFewestChannels = 8;

}  // namespace

std::vector<Plan> plan_implicit_gemm(const ConvProblem& p, const Settings& settings) {
  const int per_chunk = kChunkBytes / element_size(p.dtype);
  const std::string refusal = std::max(p.in_channels, p.out_channels) < kFewestChannels
                                  ? "under 8 channels per group on both sides"
                                  : compact_refusal(p, per_chunk);
  if (!refusal.empty()) return {declined("implicit_gemm", refusal)};
  const Runs chunks{per_chunk, true};
  Pipeline pipeline(settings);
  ConvProblem packed = p;
  std::vector<ConvBuffer> read_in_place;
  for (ConvBuffer buffer : {kInput, kOutput}) {
    if (!reads(p.pass, buffer) || p.dtype == DType::int8) continue;
    if (activations(p, buffer).channels % per_chunk == 0 && lies_in_runs(p, buffer, chunks)) {
      read_in_place.push_back(buffer);
    } else {
      pack_activations(pipeline, packed, buffer, ActivationOrder::channels_last, per_chunk);
    }
  }
  std::vector<Plan> plans;
  (p.pass == Pass::weight_grad ? add_gemm_weight_grad_plans : add_gemm_forward_plans)(
      plans, pipeline, packed, settings.tf32);
  const Plan direct = plan_direct(p, settings);
  const RunCondition aligned(p, read_in_place, chunks);
  for (Plan& plan : plans) aligned.guard(plan, direct);
  return plans;
}

}  // namespace dilconv::cuda
