#include "cpu/conv/tiled/weights.h"

#include "cpu/conv/tiled/tile_transform.h"

namespace dilconv::cpu::tiled {
namespace {

// Of the weight, so many input channels are staged at once, or, unless they are adjacent, fewer
// with this many taps in all.
constexpr Index kStagedInputs = 16, kStagedTaps = 512;

// Row-major over a piece's taps.
Steps tap_steps(const Tile& tile, Index last) {
  return {last * tile.axes[2].taps * tile.axes[1].taps, last * tile.axes[2].taps, last};
}

}  // namespace

TiledWeights::TiledWeights(const Conv& problem, const Conv& weight_view, const Settings& settings,
                           const Tile& shape, Index slab_depth, Index panel_width, bool is_frozen)
    : TiledDriver(problem, settings),
      tile(shape),
      frozen(is_frozen),
      ins(conv.in_channels, slab_depth, kernels.lanes),
      panels(channel_sets(weight_view.out_channels, panel_width, kernels.lanes)),
      slab_parts(ins[0].size(), ins[0].size(), kernels.lanes),
      weight_point(spread_pitch<float>(ins[0].size() * panels.width)),
      view_(weight_view),
      staged_inputs_(view_.weight.channel == 1
                         ? kStagedInputs
                         : std::clamp<Index>(kStagedTaps / tile.taps(), 1, kStagedInputs)),
      staged_taps_(workspace.per_worker<float>(staged_inputs_ * channel_taps_size())),
      weight_scratch_(
          workspace.per_worker<float>(scratch_size(tile, panels.width, kernels.lanes))) {
  weight_layout.width = panels.width;
  weight_layout.count = 1;
}

std::string TiledWeights::packed_layout() const {
  std::string layout = tile.name();
  // The name leaves out which axes have a single tap, but the weight's shape says that.
  for (const Index number : {view_.groups, ins.width, panels.width, weight_layout.width}) {
    layout += " " + std::to_string(number);
  }
  return layout;
}

void TiledWeights::transform_all_weights(const Run& run, float* weights) const {
  const Index parts = weight_parts({0, slabs()});
  share_out(run, view_.groups * panels.count * parts, [&](Index task, const Worker& worker) {
    const Index set = task / parts;
    const WeightPart part =
        weight_part(set / panels.count, set % panels.count, {0, slabs()}, task % parts);
    transform_weights(worker, part, weights + (set * slabs() + part.slab) * weights_size());
  });
}

WeightPart TiledWeights::weight_part(Index group, Index panel, Range some_slabs, Index part) const {
  const Index slab = some_slabs.begin + part / slab_parts.count;
  return {group, panel, slab,
          Chunks::part(part % slab_parts.count, slab_parts.width, slab_channels(slab).size())};
}

// The taps that the slab's piece owns, staged as [channel][tap][output].
StagedWeights<float> TiledWeights::staged_weights(const WeightPart& part, float* staged) const {
  auto weights = StagedWeights<float>::of(view_, part.group, panels[part.panel],
                                          shifted(part.inputs, slab_channels(part.slab).begin),
                                          staged, channel_taps_size(), 0);
  const Piece piece(conv, tile, part.slab % tile.pieces());
  const Steps pitches = tap_steps(tile, panels.width);
  for (int a = 0; a < kAxes; ++a) {
    weights.taps[a] = piece.taps[a];
    weights.tap_pitches[a] = pitches[a];
    weights.data += (piece.taps[a].begin - piece.start[a]) * pitches[a];
  }
  return weights;
}

void TiledWeights::transform_weights(const Worker& worker, const WeightPart& part,
                                     float* weights) const {
  float* const staged = worker.at(staged_taps_);
  if (frozen || tile.taps() * tile.pieces() != conv.taps()) {
    kernels.zero(staged, 1, 0, staged_inputs_ * channel_taps_size());
  }
  TileTransform transform(*this, factors, kFromWeight, tap_steps(tile, panels.width), weight_point,
                          panels[part.panel].size(), worker.at(weight_scratch_),
                          weight_layout.width, weight_layout);
  WeightPart some = part;
  for (Index first = part.inputs.begin; first < part.inputs.end; first += staged_inputs_) {
    some.inputs = {first, std::min(part.inputs.end, first + staged_inputs_)};
    staged_weights(some, staged).load(kernels, view_, worker.buffers[kWeight]);
    if (frozen) flush_subnormals(staged, some.inputs.size() * channel_taps_size());
    if (integers) {
      constexpr float kInfinity = std::numeric_limits<float>::infinity();
      const Scaling<float> doubling{nullptr,   nullptr, 1.0f * (1 << tile.passes()), 0, -kInfinity,
                                    kInfinity, false};
      kernels.affine(
          {staged, nullptr, 1, some.inputs.size() * channel_taps_size(), 0, 0, true, doubling});
    }
    for (Index c = 0; c < some.inputs.size(); ++c) {
      float* const row = weights + (first + c) * weight_layout.width;
      transform(staged + c * channel_taps_size(), row);
      for (Index p = 0; frozen && p < points; ++p) {
        for (Index i = 0; i < weight_layout.count; ++i) {
          flush_subnormals(row + p * weight_point + i * weight_layout.apart, weight_layout.width);
        }
      }
    }
  }
  if (integers) pair_weights(part, weights);
}

// In place. The part is a whole slab.
void TiledWeights::pair_weights(const WeightPart& part, float* weights) const {
  const Index width = weight_layout.width, inputs = part.inputs.size();
  for (Index p = 0; p < points; ++p) {
    for (Index i = 0; i < weight_layout.count; ++i) {
      float* const rows = weights + p * weight_point + i * weight_layout.apart;
      for (Index c = 0; c < inputs; c += 2) {
        kernels.int8_pairs.pack_rows(rows + c * width, inputs - c, width, rows + c / 2 * width,
                                     width);
      }
    }
  }
}

void TiledWeights::write_weight_grad(const Worker& worker, const WeightPart& part,
                                     const float* weights, float* totals, bool stores) const {
  float* const staged = worker.at(staged_taps_);
  TileTransform transform(*this, factors, kToWeight, tap_steps(tile, panels.width), weight_point,
                          panels[part.panel].size(), worker.at(weight_scratch_), panels.width);
  bool finite = true;
  WeightPart some = part;
  for (Index first = part.inputs.begin; first < part.inputs.end; first += staged_inputs_) {
    some.inputs = {first, std::min(part.inputs.end, first + staged_inputs_)};
    for (Index c = 0; c < some.inputs.size(); ++c) {
      finite &= transform(weights + (first + c) * panels.width, staged + c * channel_taps_size());
    }
    float* const sums = totals ? totals + first * channel_taps_size() : staged;
    if (totals) kernels.add_rows(sums, staged, 1, 0, some.inputs.size() * channel_taps_size());
    if (stores) store_weight_grad(worker.buffers, some, sums);
  }
  if (!finite) worker.run.add_doubt(HUGE_VAL);
}

void TiledWeights::store_weight_grad(const Buffers& buffers, const WeightPart& part,
                                     float* taps) const {
  staged_weights(part, taps).store(kernels, view_, buffers[kWeight]);
}

double TiledWeights::transform_cycles(double width, double share) const {
  return 40 * tile.passes() +
         tile.transform_cycles() * share * points * std::ceil(width / kernels.lanes);
}

double TiledWeights::weight_transform_cycles() const {
  return weight_cycles(kernels, view_) / conv.groups +
         1.0 * view_.groups / conv.groups * tile.pieces() * conv.in_channels * panels.count *
             transform_cycles(panels[0].size(), 0.7);
}

}  // namespace dilconv::cpu::tiled
