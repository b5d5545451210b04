#include "cpu/conv/tiled/outliers.h"

#include <utility>

#include "cpu/conv/product/panels.h"

namespace dilconv::cpu::tiled {
namespace {

constexpr Magnitude kInfinite = 0x7f800000;
constexpr double kFftAmplification = 2;

// A direct product takes at most so many input channels, output channels and taps of a row.
constexpr Index kInputs = 16, kOutputs = 64, kTaps = 32;
// Spoiled outputs are looked for in stretches of a row, and recomputed in groups.
constexpr Index kStretch = 128, kGroup = 48;
constexpr Index kWidestRowTile = 64;

double value_of(Magnitude magnitude) { return std::bit_cast<float>(magnitude); }

}  // namespace

Reach::Reach(const Tile& tile)
    : octaves(tile.fft_length() && tile.amplification() <= kFftAmplification ? kFftOctaves
                                                                             : kWinogradOctaves) {
  for (int a = 0; a < kAxes; ++a) {
    if (!tile.axes[a].keeps_to_windows()) outputs[a] = tile.axes[a].outputs;
  }
}

Outliers::Outliers(TiledDriver& driver, const Conv& conv, const Reach& reach, Vectors vectors)
    : conv_(conv),
      kernels_(&driver.kernels),
      tile_kernels_(&driver.tile_kernels),
      reach_(reach),
      planar_(vectors == Vectors::along_rows),
      cells_(driver.blocking.input_cells()),
      plane_(spread_pitch<float>(cells_ + kWidestRowTile)) {
  conv_.caches = driver.conv.caches;
  Workspace& workspace = driver.workspace;
  const bool forward = conv.pass == Pass::forward;
  const Index channels = std::min(kInputs, forward ? conv.in_channels : conv.out_channels);
  windows_ = workspace.per_worker<Magnitude>(plane_);
  reaches_ = workspace.per_worker<Magnitude>(plane_);
  staged_ = workspace.per_worker<float>(plane_ * (forward && !planar_ ? kInputs : channels));
  grads_ = workspace.per_worker<Magnitude>(forward ? 0 : 2 * plane_);
  spoiled_ = workspace.per_worker<Spoiled>(forward ? driver.blocking.output_cells() : 0);
  weights_ = workspace.per_worker<float>(
      forward ? std::min(kTaps, conv.axes[2].taps) * channels * kOutputs : 0);
}

double Outliers::cycles(double measures) const {
  if (!wants_measures()) return 0;
  double passes = 2;
  for (const Axis& axis : conv_.axes) passes += std::ceil(std::log2(axis.taps));
  return 200 + (0.7 * measures + 2.5 * passes) * cells_ / kernels_->lanes;
}

// target[i] is the largest of `span` values from source[i] on, which are `step` apart.
void Outliers::slide(Magnitude* target, const Magnitude* source, Index cells, Index span,
                     Index step) const {
  for (Index covered = 1; covered < span; source = target) {
    const Index more = std::min(covered, span - covered);
    const Index rows = span == 3 ? 3 : 2;
    covered += (rows - 1) * more;
    tile_kernels_->measure_columns(target, source, rows, more * step, cells - (covered - 1) * step);
  }
}

// Calls visit(first cell of the window, output cell, window's magnitude, whether it is spoiled,
// reach's magnitude) for the spoiled outputs, or else for `everyone`.
template <class Visit>
void Outliers::for_each_suspect(const Worker& worker, const Block& block, const Measures& measures,
                                bool everyone, const Visit& visit) const {
  const Box &input = block.input, &output = block.output;
  const Index cells = input.cells();
  const auto for_each_plane = [&](const auto& at) {
    for (Index n = 0; n < output.batch.size(); ++n) {
      for (Index z = 0; z < block.outputs[0]; ++z) at(n, z);
    }
  };
  if (!wants_measures()) {
    if (!everyone) return;
    return for_each_plane([&](Index n, Index z) {
      for (Index y = 0; y < block.outputs[1]; ++y) {
        for (Index x = 0; x < block.outputs[2]; ++x) {
          visit(input.cell(n, z, y, x), output.cell(n, z, y, x), kOctave, false, kOctave);
        }
      }
    });
  }

  Magnitude *const windows = worker.at(windows_), *const reaches = worker.at(reaches_);
  tile_kernels_->measure_columns(windows, measures.data, measures.rows, measures.pitch, cells);
  const Magnitude largest = tile_kernels_->extremes(windows, 1, 0, cells).most;
  for (int a = 0; a < kAxes; ++a) {
    slide(windows, windows, cells, conv_.axes[a].taps, block.tap_cells(a));
  }
  const auto least_window = [&](Index cell, Index rows, Index count) {
    return tile_kernels_->extremes(windows + cell + reach_.lead, rows, input.row, count).least;
  };
  // The first slot of the tile that holds this one.
  const auto tile_start = [&](int axis, Index slot) {
    const Index residues = block.tap_slots(axis);
    return slot - slot / residues % reach_.outputs[axis] * residues;
  };

  bool has_reaches = false;
  for_each_plane([&](Index n, Index z) {
    if (!everyone && least_window(input.cell(n, z, 0, 0), block.outputs[1], block.outputs[2]) >=
                         reach_.least_window(largest)) {
      return;
    }
    const Magnitude* source = windows;
    for (int a = 0; a < kAxes && !has_reaches; ++a) {
      const Index span = reach_.outputs[a] + (a == 2 ? reach_.lead : 0);
      slide(reaches, source, cells, span, block.tap_cells(a));
      if (span > 1) source = reaches;
    }
    has_reaches = true;
    for (Index y = 0; y < block.outputs[1]; ++y) {
      const Index row = input.cell(n, z, y, 0);
      const Magnitude* const row_reaches =
          reaches + input.cell(n, tile_start(0, z), tile_start(1, y), 0);
      for (Index begin = 0; begin < block.outputs[2]; begin += kStretch) {
        const Index end = std::min(begin + kStretch, block.outputs[2]);
        const Index from = tile_start(2, begin - begin % block.tap_slots(2));
        const Magnitude enough =
            reach_.least_window(tile_kernels_->extremes(row_reaches + from, 1, 0, end - from).most);
        if (!everyone && least_window(row + begin, 1, end - begin) >= enough) continue;
        for (Index x = begin; x < end; ++x) {
          const Magnitude window = windows[row + reach_.lead + x];
          if (!everyone && window >= enough) continue;
          const Magnitude reach = row_reaches[tile_start(2, x)];
          const bool spoiled = window < reach_.least_window(reach);
          if (everyone || spoiled) {
            visit(row + reach_.lead + x, output.cell(n, z, y, x), window, spoiled, reach);
          }
        }
      }
    }
  });
}

void Outliers::mend(const Worker& worker, const Block& block, const Measures& measures, bool finite,
                    Index group, Range outs, const Staged<float>& sums) const {
  Spoiled* const list = worker.at(spoiled_);
  std::size_t count = 0;
  const Index step = sums.planar ? sums.pitch : 1;
  for_each_suspect(worker, block, measures, !finite,
                   [&](Index window_cell, Index cell, Magnitude window, bool spoiled, Magnitude) {
                     float* const values = sums.at(cell, 0);
                     bool broken = false;
                     for (Index c = 0; !finite && c < outs.size(); ++c) {
                       broken |= !std::isfinite(values[c * step]);
                     }
                     if (!spoiled && !broken) return;
                     // A window of zeros gives 0, unless a weight is not finite.
                     const bool holds_nan = window > kInfinite;
                     for (Index c = 0; c < outs.size(); ++c) values[c * step] = holds_nan ? NAN : 0;
                     if (holds_nan || (window == 0 && !broken)) return;
                     list[count++] = {static_cast<std::int32_t>(window_cell),
                                      static_cast<std::int32_t>(cell)};
                   });
  if (count > 0) recompute(worker, block, {list, count}, group, outs, sums);
}

void Outliers::weigh(const Worker& worker, const Block& block, const Measures& measures,
                     Index group) const {
  Magnitude* const grads = worker.at(grads_);
  const auto measure_grads = [&] {
    const Region region = Region::output(conv_, conv_.output, block);
    const Staged<float> staged{worker.at(staged_), plane_, true};
    const Index cells = block.output.cells();
    for (Index c = 0; c < conv_.out_channels; c += kInputs) {
      const Range some{c, std::min(c + kInputs, conv_.out_channels)};
      region.load(*kernels_, worker.buffers[kOutput], shifted(some, group * conv_.out_channels),
                  staged);
      tile_kernels_->measure_columns(grads + (c > 0) * plane_, staged.data, some.size(), plane_,
                                     cells);
      if (c > 0) tile_kernels_->measure_columns(grads, grads, 2, plane_, cells);
    }
  };
  bool measured = false;
  double doubt = 0;
  for_each_suspect(worker, block, measures, false,
                   [&](Index, Index cell, Magnitude, bool, Magnitude reach) {
                     if (!std::exchange(measured, true)) measure_grads();
                     if (grads[cell] != 0) {
                       doubt += std::pow(value_of(grads[cell]) * value_of(reach), 2);
                     }
                   });
  if (doubt != 0) worker.run.add_doubt(doubt);
}

// Part of a direct convolution: some input channels, and some taps of one row of the kernel.
struct Outliers::Chunk {
  Staged<float> inputs;  // from the first of those taps on
  Index channels, taps, tap_cells;
  const float* weights;  // [tap][input][kOutputs]
  Index outs;
};

void Outliers::recompute(const Worker& worker, const Block& block, std::span<const Spoiled> spoiled,
                         Index group, Range outs, const Staged<float>& sums) const {
  const Region region = Region::input(conv_, block, Zeros::all);
  const Staged<float> staged{worker.at(staged_), planar_ ? plane_ : kInputs, planar_};
  const Axis* const axes = conv_.axes;
  for (Index c = 0; c < conv_.in_channels; c += kInputs) {
    const Range ins{c, std::min(c + kInputs, conv_.in_channels)};
    region.load_input(*kernels_, worker.buffers, shifted(ins, group * conv_.in_channels), staged);
    for (Index o = 0; o < outs.size(); o += kOutputs) {
      const Range some = shifted({o, std::min(o + kOutputs, outs.size())}, outs.begin);
      auto weights = StagedWeights<float>::of(conv_, group, some, ins, worker.at(weights_),
                                              kOutputs, ins.size() * kOutputs);
      for (Index row = 0; row < axes[0].taps * axes[1].taps; ++row) {
        const Index z = row / axes[1].taps, y = row % axes[1].taps;
        for (Index x = 0; x < axes[2].taps; x += kTaps) {
          weights.taps[0] = {z, z + 1}, weights.taps[1] = {y, y + 1};
          weights.taps[2] = {x, std::min(x + kTaps, axes[2].taps)};
          weights.load(*kernels_, conv_, worker.buffers[kWeight]);
          const Index first =
              z * block.tap_cells(0) + y * block.tap_cells(1) + x * block.tap_cells(2);
          const Chunk chunk{staged.moved_to(staged.at(first, 0)),
                            ins.size(),
                            weights.taps[2].size(),
                            block.tap_cells(2),
                            weights.data,
                            some.size()};
          const Staged<float> target = sums.moved_to(sums.at(0, o));
          planar_ ? add_along_rows(chunk, spoiled, target)
                  : add_along_channels(chunk, spoiled, target);
        }
      }
    }
  }
}

void Outliers::add_along_channels(const Chunk& chunk, std::span<const Spoiled> spoiled,
                                  const Staged<float>& sums) const {
  Segment segments[kTaps];
  for (Index t = 0; t < chunk.taps; ++t) {
    segments[t] = {t * chunk.tap_cells * kInputs, t * chunk.channels * kOutputs, chunk.channels};
  }
  for (Index first = 0; first < std::ssize(spoiled); first += kGroup) {
    RowPair rows[kGroup];
    const Index count = std::min(kGroup, std::ssize(spoiled) - first);
    for (Index i = 0; i < count; ++i) {
      rows[i] = {spoiled[first + i].window * kInputs, spoiled[first + i].output * sums.pitch};
    }
    kernels_->plain.multiply({.a = chunk.inputs.data,
                              .b = chunk.weights,
                              .c = sums.data,
                              .rows = count,
                              .vectors = ceil_div(chunk.outs, kernels_->lanes),
                              .a_step = 1,
                              .b_step = kOutputs,
                              .row_pairs = rows,
                              .segments = segments,
                              .segment_count = chunk.taps,
                              .accumulate = true});
  }
}

// Outputs that are near each other in a row take one product, of which only theirs is kept.
void Outliers::add_along_rows(const Chunk& chunk, std::span<const Spoiled> spoiled,
                              const Staged<float>& sums) const {
  Segment segments[kInputs];
  for (Index c = 0; c < chunk.channels; ++c) segments[c] = {c * kOutputs, c * plane_, chunk.taps};
  for (auto first = spoiled.begin(), end = first; first != spoiled.end(); first = end) {
    while (end != spoiled.end() && end->window - first->window < kWidestRowTile) ++end;
    float results[kOutputs][kWidestRowTile];
    kernels_->plain.multiply({.a = chunk.weights,
                              .b = chunk.inputs.data + first->window,
                              .c = results[0],
                              .rows = chunk.outs,
                              .vectors = (end[-1].window - first->window) / kernels_->lanes + 1,
                              .a_row = 1,
                              .a_step = chunk.channels * kOutputs,
                              .b_step = chunk.tap_cells,
                              .c_row = kWidestRowTile,
                              .segments = segments,
                              .segment_count = chunk.channels});
    for (Index o = 0; o < chunk.outs; ++o) {
      float* const plane = sums.at(0, o);
      const Index step = sums.planar ? 1 : sums.pitch;
      for (auto each = first; each != end; ++each) {
        plane[each->output * step] += results[o][each->window - first->window];
      }
    }
  }
}

}  // namespace dilconv::cpu::tiled
