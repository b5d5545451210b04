// Winograd's algorithm on the dilation's sub-grids: the search for a tile and a schedule.
#include <optional>

#include "cpu/conv/winograd/domain.h"

namespace dilconv::cpu {
namespace {

using namespace winograd;

constexpr double kSharedTileBytes = 48 * kMiB;
// A workspace adds to a model's peak memory, so of two plans nearly as fast the smaller wins.
constexpr double kWorkspaceThatDoubles = 512 * kMiB;

const char* refusal(const Conv& conv, const Settings& settings) {
  if (!settings.winograd) return "options.winograd is off";
  if (conv.dtype == DType::float64 || conv.dtype == DType::int8) {
    return "only float32, bfloat16 and float16 are transformed";
  }
  if (conv.strided) return "a stride above 1";
  if (conv.taps() == 1) return "a single tap leaves no multiplication to save";
  return nullptr;
}

// The batch sizes worth trying.
std::vector<double> batch_rows(const Conv& conv, const Tile& tile, Sharing sharing, int workers) {
  const double tiles = tile.count(conv);
  if (sharing == Sharing::by_channels) {
    const double ins = round_up(conv.in_channels, 16) * 1.125 * tile.pieces();
    const double outs = conv.pass == Pass::forward ? 64 * workers : round_up(conv.out_channels, 16);
    const double most = std::max(1.0, kSharedTileBytes / (4 * tile.points() * (ins + outs)));
    return {most, most / 4};
  }
  std::vector<double> sizes;
  for (const double rows : {12, 24, 48, 96, 192}) {
    sizes.push_back(rows);
    if (rows >= tiles) break;
  }
  return sizes;
}

}  // namespace

std::vector<Plan> plan_winograd(const Conv& conv, const Settings& settings) {
  if (const char* reason = refusal(conv, settings)) return {declined("winograd", reason)};
  const bool forward = conv.pass == Pass::forward;
  const Plan fallback =
      forward ? plan_direct_repair(conv, settings) : plan_direct_weight_grad(conv, settings);
  const double weight_bytes =
      4.0 * conv.groups * conv.in_channels * conv.out_channels * conv.taps();
  const double most_bytes = 96 * kMiB + 3 * weight_bytes;
  const int lanes = kernels_for<float>(settings.isa).lanes;

  std::vector<Plan> plans;
  for (const Tile& tile : promising_tiles(conv, lanes, 6)) {
    for (const Sharing sharing : {Sharing::by_tiles, Sharing::by_channels}) {
      std::optional<Plan> best;
      for (const double rows : batch_rows(conv, tile, sharing, workers_for(conv, settings))) {
        Plan plan = (forward ? plan_forward : plan_weight_grad)(conv, settings,
                                                                {tile, sharing, rows}, fallback);
        plan.variant = tile.name() + (sharing == Sharing::by_tiles ? " by tiles" : " by channels");
        plan.cost *= 1 + plan.workspace / kWorkspaceThatDoubles;
        if (plan.workspace <= most_bytes && (!best || plan.cost < best->cost))
          best = std::move(plan);
      }
      if (best) plans.push_back(*std::move(best));
    }
  }
  if (plans.empty()) return {declined("winograd", "no tile fits the memory limit")};
  std::stable_sort(plans.begin(), plans.end(),
                   [](const Plan& a, const Plan& b) { return a.cost < b.cost; });
  if (!settings.every_variant) plans.resize(1);
  return plans;
}

}  // namespace dilconv::cpu
