// Winograd's algorithm on the dilation's sub-grids: the search for a tile and a schedule, and what
// runs in its place where it would not be exact enough.
#include <optional>

#include "cpu/conv/winograd/counting.h"
#include "cpu/conv/winograd/domain.h"
#include "cpu/runtime/isa.h"

namespace dilconv::cpu {
namespace {

using namespace winograd;

constexpr double kSharedTileBytes = 48 * kMiB;
// What the docs promise, less room for rounding and for whatever else a call holds.
constexpr double kMostBytes = 96 * kMiB, kMostBytesPerExtraWorker = 3.5 * kMiB;
constexpr int kIncludedWorkers = 8;
// A workspace adds to a model's peak memory, so of two plans nearly as fast the smaller wins: one
// this many times the limit would count double.
constexpr double kLimitsThatDouble = 5.3;

struct Offer {
  Schedule schedule;
  double cost;
  Candidate pass;
};

const char* refusal(const Conv& conv, const Settings& settings) {
  if (!settings.winograd) return "options.winograd is off";
  if (conv.dtype == DType::float64) return "float64 is not transformed";
  if (conv.dtype == DType::int8 && settings.dot_products && has_int8_dot(settings.isa)) {
    return "int8 has faster dot products";
  }
  if (conv.strided) return "a stride above 1";
  if (conv.taps() == 1) return "a single tap leaves no multiplication to save";
  return nullptr;
}

// Leaves just F(2,2) and F(2,3) to choose from.
Conv with_exact_tiles(Conv conv) {
  std::ranges::fill(conv.causal, true);
  return conv;
}

// The schedules worth trying, which are `base` with other sizes.
std::vector<Schedule> schedules(const Conv& conv, const Settings& settings, const Schedule& base) {
  const Tile& tile = base.tile;
  const bool forward = conv.pass == Pass::forward;
  const double tiles = tile.count(conv), workers = workers_for(conv, settings);
  const double ins = round_up(conv.in_channels, 16) * 1.125 * tile.pieces();
  const double outs = round_up(conv.out_channels, 16);
  std::vector<Schedule> all;
  // Batches of `most` rows and some smaller ones, as far as they differ.
  const auto add = [&](Schedule schedule, double most, std::initializer_list<double> shares) {
    for (const double share : shares) {
      schedule.rows = std::max(1.0, most * share);
      if (!all.empty() && share < 1 && schedule.rows >= tiles) all.pop_back();
      all.push_back(schedule);
    }
  };
  const auto fitting = [&](double channels) {
    return kSharedTileBytes / (4 * tile.points() * channels);
  };
  if (base.sharing == Sharing::by_tiles) {
    add(base, 192, {1, 0.5, 0.25, 0.125, 0.0625});
  } else if (base.sharing == Sharing::by_points) {
    add(base, fitting(ins + outs), {1, 0.5, 0.25, 0.125});
    Schedule staged = base;
    for (const Index chunks : {1, 4}) {
      if (!forward || chunks * kSlabDepth >= conv.in_channels) break;
      staged.stage_chunks = chunks;
      add(staged, fitting(ins * chunks * kSlabDepth / conv.in_channels + outs), {1});
    }
  } else {
    // Narrower sets of channels make more tasks, each of which reads the whole batch.
    for (Schedule narrow = base; narrow.panel_width >= 16;) {
      const double panels = ceil_div(conv.out_channels, narrow.panel_width);
      const double slabs = ceil_div(conv.in_channels, narrow.slab_depth) * tile.pieces();
      add(narrow, fitting(ins + (forward ? narrow.panel_width * std::min(workers, panels) : outs)),
          {1, 0.25});
      if (base.frozen || panels * (forward ? 1 : slabs) >= 4 * workers) break;
      (!forward && narrow.slab_depth > narrow.panel_width ? narrow.slab_depth
                                                          : narrow.panel_width) /= 2;
    }
  }
  return all;
}

// Adds the best schedule for a tile and a way of sharing, if one fits the memory limit.
void add_offer(const Conv& conv, const Settings& settings, const Schedule& base,
               std::vector<Offer>& offers) {
  const int workers = workers_for(conv, settings);
  const double allowed =
      kMostBytes + kMostBytesPerExtraWorker * std::max(workers - kIncludedWorkers, 0);
  const double weight_bytes =
      4.0 * conv.groups * conv.in_channels * conv.out_channels * conv.taps();
  std::optional<Offer> best;
  for (const Schedule& schedule : schedules(conv, settings, base)) {
    Candidate pass =
        (conv.pass == Pass::forward ? plan_forward : plan_weight_grad)(conv, settings, schedule);
    const double cost =
        pass.cycles / kCyclesPerSecond * (1 + pass.workspace / (kLimitsThatDouble * allowed));
    if (pass.workspace > allowed + 3 * weight_bytes || (best && best->cost <= cost)) continue;
    best = {schedule, cost, std::move(pass)};
  }
  if (best) offers.push_back(*std::move(best));
}

// The cheapest first.
std::vector<Offer> search(const Conv& conv, const Settings& settings, std::size_t most_tiles) {
  const int lanes = kernels_for<float>(settings.isa).lanes;
  std::vector<Offer> offers;
  const auto try_every_sharing = [&](const Tile& tile, bool frozen) {
    for (const Sharing sharing : {Sharing::by_tiles, Sharing::by_channels, Sharing::by_points}) {
      add_offer(conv, settings, {.tile = tile, .sharing = sharing, .frozen = frozen}, offers);
    }
  };
  // The first tiles settle the way of sharing, which the tile hardly affects.
  for (const Tile& tile : promising_tiles(conv, lanes, most_tiles)) {
    if (offers.size() < 4) {
      try_every_sharing(tile, false);
    } else {
      const Sharing sharing = std::ranges::min_element(offers, {}, &Offer::cost)->schedule.sharing;
      add_offer(conv, settings, {.tile = tile, .sharing = sharing}, offers);
    }
  }
  // One tile for all sizes of input, so that a frozen weight is packed once.
  if (settings.frozen && conv.pass == Pass::forward) {
    for (const Tile& tile : tiles_for_any_size(conv, lanes)) {
      if (packed_bytes(conv, tile, lanes) > settings.most_packed_bytes) continue;
      try_every_sharing(tile, true);
      break;
    }
  }
  std::ranges::stable_sort(offers, {}, &Offer::cost);
  return offers;
}

std::string variant_of(const Schedule& schedule) {
  constexpr const char* kSharings[] = {" by tiles", " by channels", " by points"};
  return schedule.tile.name() + kSharings[static_cast<int>(schedule.sharing)] +
         (schedule.frozen ? ", packed" : "");
}

// What all of a problem's Winograd plans fall back on. It reads the weight itself.
class Fallbacks {
 public:
  Fallbacks(const Conv& conv, Settings settings)
      : forward_(conv.pass == Pass::forward), counting_(conv, settings) {
    settings.frozen = settings.every_variant = false;
    direct_ = plan_direct(conv, settings).front();
    repair_ = forward_ ? plan_direct_repair(conv, settings) : direct_;
    workspace = std::max(direct_.workspace, repair_.workspace);
    if (!forward_ || conv.prologue.any()) return;
    // The choice below looks at all of the input, which a causal result may not depend on.
    for (int a = 0; a < kAxes; ++a) {
      if (conv.causal[a] && conv.axes[a].taps > 1) return;
    }

    // The tiles of causal axes also count exactly, as long as no sum in the domain outgrows a
    // float's digits. Each factor makes sums at most 6 times as large, in units of its halves.
    const std::vector<Offer> offers = search(with_exact_tiles(conv), settings, 1);
    if (offers.empty() || offers.front().cost > direct_.cost) return;
    const Tile& tile = offers.front().schedule.tile;
    exact_ = offers.front().pass.run;
    largest_product_ =
        0x1p24 / conv.in_channels / tile.pieces() / tile.taps() / std::pow(6, tile.passes());
    workspace = std::max(workspace, offers.front().pass.workspace);
  }

  void run(const Candidate& pass, const Buffers& buffers, const Launch& launch) const {
    if (!forward_) {
      if (counting_.integer_operands(buffers, launch) || !pass.run(buffers, launch)) {
        direct_.run(buffers, launch);
      }
      return;
    }
    const std::optional<float> weight = counting_.integer_weights(buffers, launch);
    if (weight &&
        !(exact_ && *weight * counting_.largest_input(buffers, launch) <= largest_product_)) {
      return direct_.run(buffers, launch);
    }
    if (!(weight ? exact_ : pass.run)(buffers, launch)) repair_.run(buffers, launch);
  }

  std::size_t workspace;

 private:
  bool forward_;
  Counting counting_;
  Plan direct_, repair_;
  decltype(Candidate::run) exact_;
  double largest_product_ = 0;  // of a weight and an input, for `exact_`
};

// Its results are exact, so it needs no fallbacks.
std::vector<Plan> plan_int8(const Conv& conv, const Settings& settings) {
  std::vector<Offer> offers;
  for (const Tile& tile : promising_tiles(conv, kernels_for<float>(settings.isa).lanes, 6)) {
    // Each factor adds up two inputs, and three weights or two doubled ones.
    double largest_sum = 0x1p14 * conv.in_channels * tile.pieces();
    for (const Factor& factor : tile.factors()) {
      if (factor.taps > 1) largest_sum *= factor.taps == 2 ? 8 : 6;
    }
    if (largest_sum >= 0x1p31) continue;
    add_offer(conv, settings, {.tile = tile, .sharing = Sharing::by_tiles}, offers);
  }
  if (offers.empty()) return {declined("winograd", "no tile fits int32 and the memory limit")};
  std::ranges::stable_sort(offers, {}, &Offer::cost);
  std::vector<Plan> plans;
  for (const Offer& offer : std::span(offers).first(settings.every_variant ? offers.size() : 1)) {
    plans.push_back({"winograd", variant_of(offer.schedule), "", offer.cost, offer.pass.workspace,
                     offer.pass.run});
  }
  return plans;
}

}  // namespace

std::vector<Plan> plan_winograd(const Conv& conv, const Settings& settings) {
  if (const char* reason = refusal(conv, settings)) return {declined("winograd", reason)};
  if (conv.dtype == DType::int8) return plan_int8(with_exact_tiles(conv), settings);
  std::vector<Offer> offers = search(conv, settings, 6);
  if (offers.empty()) return {declined("winograd", "no tile fits the memory limit")};
  if (!settings.every_variant) offers.resize(1);

  const auto fallbacks = std::make_shared<const Fallbacks>(conv, settings);
  std::vector<Plan> plans;
  for (const Offer& offer : offers) {
    plans.push_back({"winograd", variant_of(offer.schedule), "", offer.cost,
                     std::max(offer.pass.workspace, fallbacks->workspace),
                     [fallbacks, pass = offer.pass](const Buffers& buffers, const Launch& launch) {
                       fallbacks->run(pass, buffers, launch);
                     },
                     offer.pass.packing});
  }
  return plans;
}

}  // namespace dilconv::cpu
