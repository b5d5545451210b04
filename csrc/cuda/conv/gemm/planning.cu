// What "implicit_gemm" accepts, and how its operands reach the layout that it reads.
#include "cuda/conv/algorithms.h"
#include "cuda/conv/gemm/main_loop.cuh"
#include "cuda/conv/packing.h"

namespace dilconv::cuda {
namespace {

// With fewer on both sides, nearly all of a tile is empty.
constexpr Index kFewestChannels = 8;

bool lies_in_chunks(const ConvProblem& p, ConvBuffer buffer, int per_chunk) {
  const Activations a = activations(p, buffer);
  Index bits = a.channels | (p.batch > 1 ? a.strides.batch : 0);
  for (int axis = 0; axis < kAxes; ++axis) bits |= a.size[axis] > 1 ? a.strides.spatial[axis] : 0;
  return a.strides.channel == 1 && bits % per_chunk == 0;
}

// Plans see strides but not addresses, and a slice of channels can start anywhere.
void fall_back_when_misaligned(Plan& plan, const std::vector<ConvBuffer>& read_in_place,
                               const Plan& fallback) {
  plan.workspace = std::max(plan.workspace, fallback.workspace);
  plan.run = [read_in_place, aligned = plan.run, misaligned = fallback.run](const Buffers& buffers,
                                                                            const Launch& on) {
    std::uintptr_t bits = 0;
    for (ConvBuffer buffer : read_in_place)
      bits |= reinterpret_cast<std::uintptr_t>(buffers[buffer]);
    (bits % kChunkBytes == 0 ? aligned : misaligned)(buffers, on);
  };
}

}  // namespace

std::vector<Plan> plan_implicit_gemm(const ConvProblem& p, const Settings& settings) {
  const int per_chunk = kChunkBytes / element_size(p.dtype);
  const std::string refusal = std::max(p.in_channels, p.out_channels) < kFewestChannels
                                  ? "under 8 channels per group on both sides"
                                  : compact_refusal(p, per_chunk);
  if (!refusal.empty()) return {declined("implicit_gemm", refusal)};
  Pipeline pipeline(settings);
  ConvProblem packed = p;
  std::vector<ConvBuffer> read_in_place;
  for (ConvBuffer buffer : {kInput, kOutput}) {
    if (!reads(p.pass, buffer) || p.dtype == DType::int8) continue;
    if (lies_in_chunks(p, buffer, per_chunk)) {
      read_in_place.push_back(buffer);
    } else {
      pack_activations(pipeline, packed, buffer, ActivationOrder::channels_last, per_chunk);
    }
  }
  std::vector<Plan> plans;
  (p.pass == Pass::weight_grad ? add_gemm_weight_grad_plans : add_gemm_forward_plans)(
      plans, pipeline, packed, settings.tf32);
  const Plan direct = plan_direct(p, settings);
  for (Plan& plan : plans) fall_back_when_misaligned(plan, read_in_place, direct);
  return plans;
}

}  // namespace dilconv::cuda
