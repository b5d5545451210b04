#include "cpu/conv/fft/stages.h"

namespace dilconv::cpu::fft {
namespace {

using namespace tiled;

constexpr Index kFewestTaps = 16, kMostPieces = 512;
// Each stage of a causal filter has tiles at most so many times shorter than the one before.
constexpr Index kStageRatio = 16, kDirectTaps = 32;

bool leaves_out_both_ends(const Conv& conv) { return conv.causal[2] && conv.pass != Pass::forward; }

std::vector<Stage> stages_for(const Conv& conv, Index length) {
  const Index taps = conv.axes[2].taps, half = length / 2;
  if (!conv.causal[2]) {
    if (taps <= length * 3 / 4) return {{length, length + 1 - taps, taps, 1, 0}};
    return {{length, half, half, ceil_div(taps, half), taps - round_up(taps, half)}};
  }
  const bool both_ends = leaves_out_both_ends(conv);
  std::vector<Stage> stages;
  Index left = taps, outputs = half;
  const auto octaves = [](Index ratio) { return std::countr_zero<std::uint64_t>(ratio); };
  for (Index count = ceil_div(octaves(ceil_div(half, kDirectTaps)), octaves(kStageRatio));
       count >= 0; --count) {
    const bool first = stages.empty();
    const Index pieces = both_ends && first ? left / outputs - 2 : ceil_div(left, outputs) - 1;
    stages.push_back({2 * outputs, outputs, outputs, pieces, taps - (pieces + 1) * outputs});
    if (both_ends && (!first || taps % outputs != 0)) {
      stages.push_back({2 * outputs, outputs, outputs, first ? 1 : pieces, outputs});
    }
    left = outputs;
    if (count > 0) outputs >>= octaves(outputs / kDirectTaps) / count;
  }
  stages.push_back({0, 1, 1, left, taps - left});
  if (both_ends) stages.push_back({0, 1, 1, left, 0});
  return stages;
}

}  // namespace

std::vector<Index> filter_lengths(const Conv& conv) {
  const Index taps = conv.axes[2].taps;
  std::vector<Index> lengths;
  if (taps < kFewestTaps || conv.taps() > taps) return lengths;
  for (Index length = kShortestFft; length <= kLongestFft; length *= 2) {
    if (conv.causal[2] ? length / 2 >= taps : length > 16 * taps) break;
    if (leaves_out_both_ends(conv) && length / 2 * 3 > taps) break;
    if (taps <= kMostPieces * length / 2 || length == kLongestFft) lengths.push_back(length);
  }
  return lengths;
}

StagedFilter::StagedFilter(const Conv& problem, const Settings& settings, Index length)
    : TiledDriver(problem, settings),
      kernel(conv),
      stages(stages_for(conv, length)),
      columns(workspace.per_worker<float>(length * kernels.lanes)),
      scratch(workspace.per_worker<float>(length * kernels.lanes)) {
  reach.octaves = kFftOctaves;
  if (leaves_out_both_ends(conv)) return;  // and so keeps to windows
  // Blocks start early enough for the first piece, and for Outliers to see a causal tile's cells.
  const Stage& longest = stages[0];
  reach.outputs[2] = conv.causal[2] ? 1 : longest.outputs;
  reach.lead = (conv.causal[2] ? longest.outputs : 0) - longest.first_tap;
  conv.axes[2].taps += reach.lead;
  conv.axes[2].pad += reach.lead * conv.axes[2].dilation;
}

std::string StagedFilter::stage_names() const {
  std::string name;
  for (const Stage& stage : stages) {
    if (stage.length == 0) continue;
    name += (name.empty() ? "FFT(" : "+FFT(") + std::to_string(stage.outputs) + "," +
            std::to_string(stage.taps) + ")";
    if (stage.pieces > 1) name += "*" + std::to_string(stage.pieces);
  }
  return name;
}

bool StagedFilter::transform(const Worker& worker, Transform kind, const Stage& stage, float* cells,
                             Index length, float* points, Index step) const {
  LineTransform line{cells, points, kernels.lanes, step, {1, 1}, {}, {}, 1};
  if (kind >= kToWeight) line = {points, cells, step, kernels.lanes, {1, 1}, {}, {}, 1};
  line.fft_length = stage.length;
  line.length = length;
  line.fft_scratch = worker.at(scratch);
  return tile_kernels.fft[kind](line);
}

double StagedFilter::transform_cycles(const Stage& stage) const {
  const bool spills = 4 * stage.length * kernels.lanes > conv.caches.level1 / 2;
  return 150 + (spills ? 1 : 0.75) * std::log2(stage.length) * stage.points();
}

}  // namespace dilconv::cpu::fft
