#include "cpu/conv/tiled/fallbacks.h"

namespace dilconv::cpu::tiled {
namespace {

// Terms so many times a weight gradient's size leave it within 1e-4, even through the largest
// tiles.
constexpr double kBearableDoubt = 20;

Plan cheapest_plain_plan(const Conv& conv, const Settings& settings) {
  Plan best = plan_direct(conv, settings).front();
  // With few channels the direct algorithm leaves most lanes empty.
  if (std::min(conv.in_channels, conv.out_channels) >= 16) return best;
  for (const auto algorithm : {plan_depthwise, plan_narrow, plan_matrix}) {
    for (Plan& plan : algorithm(conv, settings)) {
      if (plan.refusal.empty() && plan.cost < best.cost) best = std::move(plan);
    }
  }
  return best;
}

}  // namespace

Fallbacks::Fallbacks(const Conv& conv, Settings settings)
    : forward_(conv.pass == Pass::forward),
      wants_counting_tiles_(forward_ && !conv.prologue.any()),
      counting_(conv, settings) {
  settings.frozen = settings.every_variant = false;
  plain_ = cheapest_plain_plan(conv, settings);
  workspace_ = plain_.workspace;
  // Taking them depends on all of the input, which a causal result may not.
  for (int a = 0; a < kAxes; ++a)
    wants_counting_tiles_ &= !conv.causal[a] || conv.axes[a].taps == 1;
}

// No sum in the domain may outgrow a float's digits. Each factor makes sums at most 6 times as
// large, in units of its halves.
void Fallbacks::offer_counting_tiles(const Conv& conv, const Tile& tile, const Candidate& pass) {
  if (pass.cycles / kCyclesPerSecond > plain_.cost) return;
  counting_tiles_ = pass.run;
  largest_product_ =
      0x1p24 / conv.in_channels / tile.pieces() / tile.taps() / std::pow(6, tile.passes());
  workspace_ = std::max(workspace_, pass.workspace);
}

void Fallbacks::run(const Candidate& pass, const Buffers& buffers, const Launch& launch) const {
  if (!forward_) return run_weight_grad(pass, buffers, launch);
  const std::optional<float> weight = counting_.integer_weights(buffers, launch);
  if (!weight) return pass.run({buffers, launch});
  if (counting_tiles_ && *weight * counting_.largest_input(buffers, launch) <= largest_product_) {
    return counting_tiles_({buffers, launch});
  }
  plain_.run(buffers, launch);
}

void Fallbacks::run_weight_grad(const Candidate& pass, const Buffers& buffers,
                                const Launch& launch) const {
  if (!counting_.integer_operands(buffers, launch)) {
    const Run run{buffers, launch};
    pass.run(run);
    if (run.doubt == 0) return;
    const double size = counting_.weight_size(buffers);
    if (std::isfinite(size) && std::sqrt(run.doubt) <= kBearableDoubt * size) return;
  }
  plain_.run(buffers, launch);
}

}  // namespace dilconv::cpu::tiled
