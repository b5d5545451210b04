// The algorithms `winograd` and `fft`: the search for a tile, and for a way to run it.
#include <optional>

#include "cpu/conv/fft/stages.h"
#include "cpu/conv/tiled/domain.h"
#include "cpu/conv/tiled/fallbacks.h"
#include "cpu/conv/tiled/rows.h"
#include "cpu/runtime/isa.h"

namespace dilconv::cpu {
namespace {

using namespace tiled;

constexpr double kSharedTileBytes = 48 * kMiB;
// What the docs promise, less room for rounding and for whatever else a call holds.
constexpr double kMostBytes = 96 * kMiB, kMostBytesPerExtraWorker = 3.5 * kMiB;
constexpr int kIncludedWorkers = 8;
// A workspace adds to a model's peak memory, so of two plans nearly as fast the smaller wins: one
// this many times the limit would count double.
constexpr double kLimitsThatDouble = 5.3;

// A filter has at most so many input channels to a group, and pairs of an input and an output.
constexpr Index kMostFilterInputs = 32, kMostFilterPairs = 1024;
// How many tiles are costed in full.
constexpr std::size_t kChannelTiles = 6, kRowTiles = 4;

struct Offer {
  double cost;
  Candidate pass;
  Schedule schedule{};
};

const char* refusal(const Conv& conv, const Settings& settings, Family family) {
  if (!settings.winograd) return "options.winograd is off";
  if (conv.dtype == DType::float64) return "float64 is not transformed";
  if (conv.dtype == DType::int8 && family == Family::fft) return "int8 is exact, and an FFT is not";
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

// Gathers the ways to run one problem.
class Search {
 public:
  Search(const Conv& conv, const Settings& settings, Family family)
      : conv_(conv), settings_(settings), family_(family) {}

  // The first tiles settle the way of sharing, which the tile hardly affects.
  void add_along_channels(std::size_t most_tiles) {
    const TileSearch search{family_, Vectors::along_channels, lanes_};
    const std::size_t before = offers_.size();
    for (const Tile& tile : promising_tiles(conv_, search, most_tiles)) {
      const auto own = std::span(offers_).subspan(before);
      if (own.size() < 4) {
        add_every_sharing(tile, false);
      } else {
        add({.tile = tile,
             .sharing = std::ranges::min_element(own, {}, &Offer::cost)->schedule.sharing});
      }
    }
    for_packed_tiles(search, [&](const Tile& tile) { return add_every_sharing(tile, true); });
  }

  void add_along_rows() {
    if (std::max(conv_.in_channels, conv_.out_channels) > kMostRowChannels) return;
    const TileSearch search{family_, Vectors::along_rows, lanes_};
    for (const Tile& tile : promising_tiles(conv_, search, kRowTiles)) {
      keep(priced(plan_along_rows(conv_, settings_, tile, false)));
    }
    for_packed_tiles(search, [&](const Tile& tile) {
      return keep(priced(plan_along_rows(conv_, settings_, tile, true)));
    });
  }

  void add_filters() {
    const Index pairs = conv_.in_channels * conv_.out_channels;
    if (conv_.in_channels > kMostFilterInputs || pairs > kMostFilterPairs) return;
    const std::size_t before = offers_.size();
    // The buffers of a very long filter are large, so fewer workers may have to do.
    for (Settings own = settings_; offers_.size() == before && own.threads > 0; own.threads /= 2) {
      for (const Index length : fft::filter_lengths(conv_)) {
        for (int frozen = 0; frozen <= freezes(); ++frozen) {
          keep(priced(fft::plan_along_tiles(conv_, own, length, frozen)));
          if (pairs > 1 || conv_.groups == 1) continue;
          keep(priced(fft::plan_along_groups(conv_, own, length, frozen)));
        }
      }
    }
  }

  // The best schedule for a tile and a way of sharing, if one fits.
  bool add(const Schedule& base) {
    std::optional<Offer> best;
    for (const Schedule& schedule : schedules(conv_, settings_, base)) {
      const auto plan = conv_.pass == Pass::forward ? plan_forward : plan_weight_grad;
      std::optional<Offer> offer = priced(plan(conv_, settings_, schedule));
      if (!offer || (best && best->cost <= offer->cost)) continue;
      best = std::move(offer);
      best->schedule = schedule;
    }
    return keep(std::move(best));
  }

  // The cheapest first.
  std::vector<Offer> take() {
    std::ranges::stable_sort(offers_, {}, &Offer::cost);
    return std::move(offers_);
  }

 private:
  bool freezes() const { return settings_.frozen && conv_.pass == Pass::forward; }

  bool add_every_sharing(const Tile& tile, bool frozen) {
    bool fits = false;
    for (const Sharing sharing : {Sharing::by_tiles, Sharing::by_channels, Sharing::by_points}) {
      fits |= add({.tile = tile, .sharing = sharing, .frozen = frozen});
    }
    return fits;
  }

  // A frozen weight takes the same tile at all sizes of input, so that it is packed once: the best
  // that fits. With `every_packing`, the best within each smaller bound follow.
  template <class Add>
  void for_packed_tiles(const TileSearch& search, const Add& try_tile) {
    if (!freezes()) return;
    double bound = settings_.most_packed_bytes;
    for (const Tile& tile : tiles_for_any_size(conv_, search)) {
      const double least_bytes = weight_bytes_ / conv_.taps() * tile.pieces() * tile.points();
      if (least_bytes > bound || !try_tile(tile)) continue;
      if (!settings_.every_packing || least_bytes <= 2 * weight_bytes_) return;
      bound = 0.8 * least_bytes;
    }
  }

  // None if it breaks a limit on memory.
  std::optional<Offer> priced(Candidate pass) const {
    if (pass.workspace > allowed_ + 3 * weight_bytes_) return {};
    if (pass.packing.bytes > settings_.most_packed_bytes) return {};
    const double seconds = pass.cycles / kCyclesPerSecond;
    return Offer{seconds * (1 + pass.workspace / (kLimitsThatDouble * allowed_)), std::move(pass)};
  }
  bool keep(std::optional<Offer> offer) {
    if (offer) offers_.push_back(*std::move(offer));
    return offer.has_value();
  }

  Conv conv_;
  Settings settings_;
  Family family_;
  int lanes_ = kernels_for<float>(settings_.isa).lanes;
  double allowed_ = kMostBytes + kMostBytesPerExtraWorker *
                                     std::max(workers_for(conv_, settings_) - kIncludedWorkers, 0);
  double weight_bytes_ = 4.0 * conv_.groups * conv_.in_channels * conv_.out_channels * conv_.taps();
  std::vector<Offer> offers_;
};

// Its results are exact, so it needs no fallbacks.
std::vector<Plan> plan_int8(const Conv& conv, const Settings& settings) {
  Search search(conv, settings, Family::winograd);
  const int lanes = kernels_for<float>(settings.isa).lanes;
  for (const Tile& tile :
       promising_tiles(conv, {Family::winograd, Vectors::along_channels, lanes}, kChannelTiles)) {
    // Each factor adds up two inputs, and three weights or two doubled ones.
    double largest_sum = 0x1p14 * conv.in_channels * tile.pieces();
    for (const Factor& factor : tile.factors()) {
      if (factor.taps > 1) largest_sum *= factor.taps == 2 ? 8 : 6;
    }
    if (largest_sum < 0x1p31) search.add({.tile = tile, .sharing = Sharing::by_tiles});
  }
  const std::vector<Offer> offers = search.take();
  if (offers.empty()) return {declined("winograd", "no tile fits int32 and the memory limit")};
  std::vector<Plan> plans;
  for (const Offer& offer : std::span(offers).first(settings.every_variant ? offers.size() : 1)) {
    plans.push_back({"winograd", offer.pass.variant, "", offer.cost, offer.pass.workspace,
                     [run = offer.pass.run](const Buffers& buffers, const Launch& launch) {
                       run({buffers, launch});
                     }});
  }
  return plans;
}

std::vector<Plan> plan_tiles(const Conv& conv, const Settings& settings, Family family) {
  const char* const name = family == Family::fft ? "fft" : "winograd";
  if (const char* reason = refusal(conv, settings, family)) return {declined(name, reason)};
  if (conv.dtype == DType::int8) return plan_int8(with_exact_tiles(conv), settings);
  Search search(conv, settings, family);
  search.add_along_channels(family == Family::fft ? kChannelTiles / 2 : kChannelTiles);
  search.add_along_rows();
  if (family == Family::fft) search.add_filters();
  std::vector<Offer> offers = search.take();
  if (offers.empty()) {
    return {declined(name, family == Family::fft
                               ? "no axis that is not causal has 5 taps, nor is it a long filter "
                                 "of few channels; or no tile fits the memory limit"
                               : "no tile fits the memory limit")};
  }
  if (!settings.every_variant && !settings.every_packing) offers.resize(1);

  const auto fallbacks = std::make_shared<Fallbacks>(conv, settings);
  if (fallbacks->wants_counting_tiles()) {
    Search exact(with_exact_tiles(conv), without_freezing(settings), Family::winograd);
    exact.add_along_channels(1);
    if (const std::vector<Offer> found = exact.take(); !found.empty()) {
      fallbacks->offer_counting_tiles(conv, found[0].schedule.tile, found[0].pass);
    }
  }
  std::vector<Plan> plans;
  for (const Offer& offer : offers) {
    plans.push_back({name, offer.pass.variant, "", offer.cost,
                     std::max(offer.pass.workspace, fallbacks->workspace()),
                     [fallbacks, pass = offer.pass](const Buffers& buffers, const Launch& launch) {
                       fallbacks->run(pass, buffers, launch);
                     },
                     offer.pass.packing});
  }
  return plans;
}

}  // namespace

std::vector<Plan> plan_winograd(const Conv& conv, const Settings& settings) {
  return plan_tiles(conv, settings, Family::winograd);
}

std::vector<Plan> plan_fft(const Conv& conv, const Settings& settings) {
  return plan_tiles(conv, settings, Family::fft);
}

}  // namespace dilconv::cpu
