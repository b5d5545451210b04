#include "cpu/conv/matrix/unfolding.h"

#include "cpu/conv/staging/staging.h"

namespace dilconv::cpu {
namespace {

constexpr Index kMostLanes = 16;          // of a vector, on any target
constexpr Index kSpare = 2 * kMostLanes;  // values after a staged buffer
// Of values further apart than this, a prefetch would bring in mostly the gaps.
constexpr Index kWidestPrefetchedStep = 4;
// Prefetching more than this share of the core's cache would push out what is being worked on.
constexpr double kPrefetchedCacheShare = 0.3;

}  // namespace

void Operand::anticipate(Lookahead& lookahead) const {
  if (!far || lines.count <= 0 || depth.count <= 0) return;
  const Index bytes = element_size(dtype);
  const char* const first = static_cast<const char*>(data) + (lines.origin + depth.origin) * bytes;
  if (panel > 0) {
    return lookahead.add(first, depth.count * panel * bytes, ceil_div(lines.count, panel),
                         panel * lines.step * bytes);
  }
  const bool along_depth = depth.count > 1 && (lines.count == 1 || depth.step < lines.step);
  const Offsets &inner = along_depth ? depth : lines, &outer = along_depth ? lines : depth;
  if (inner.step < 0 || outer.step < 0 || inner.step > kWidestPrefetchedStep) return;
  const Index run = (inner.count - 1) * inner.step + 1;
  if (outer.step <= run)
    return lookahead.add(first, ((outer.count - 1) * outer.step + run) * bytes);
  lookahead.add(first, run * bytes, outer.count, outer.step * bytes);
}

NestedOffsets& NestedOffsets::add_loop(Index count, Index stride, Index times) {
  if (count == 1) return *this;
  if (loops_ > 0 && counts_[loops_ - 1] * strides_[loops_ - 1] == stride * times) {
    counts_[loops_ - 1] *= count;
  } else {
    counts_[loops_] = count;
    strides_[loops_++] = stride * times;
  }
  return *this;
}

Offsets NestedOffsets::offsets(std::vector<Index>& table) const {
  if (evenly_spaced()) return {counts_[0], origin_, strides_[0]};
  Index total = 1;
  for (int loop = 0; loop < loops_; ++loop) total *= counts_[loop];
  table.resize(total);
  Index* const offsets = table.data();
  offsets[0] = origin_;
  for (Index loop = 0, listed = 1; loop < loops_; listed *= counts_[loop++]) {
    Index* next = offsets + listed;
    for (Index value = 1; value < counts_[loop]; ++value) {
      const Index shift = value * strides_[loop];
      for (Index i = 0; i < listed; ++i) *next++ = offsets[i] + shift;
    }
  }
  return {total, 0, 0, offsets};
}

std::optional<TermOrder> TermOrder::of(const Conv& conv, Index channels, Index channel_stride) {
  for (const bool taps_outer : {conv.taps() == 1, conv.taps() != 1}) {
    const NestedOffsets terms =
        TermOrder{taps_outer, 0}.term_offsets(conv, channels, channel_stride, conv.weight.spatial);
    std::vector<Index> unused;
    if (terms.evenly_spaced()) return TermOrder{taps_outer, terms.offsets(unused).step};
  }
  return {};
}

NestedOffsets TermOrder::term_offsets(const Conv& conv, Index channels, Index channel_stride,
                                      const Index (&strides)[kAxes],
                                      const Index (&times)[kAxes]) const {
  NestedOffsets terms;
  if (taps_outer) terms.add_loop(channels, channel_stride);
  for (int a = kAxes - 1; a >= 0; --a) terms.add_loop(conv.axes[a].taps, strides[a], times[a]);
  if (!taps_outer) terms.add_loop(channels, channel_stride);
  return terms;
}

Conv as_undilated(Conv conv) {
  for (Axis& axis : conv.axes) {
    if (axis.output == 1) continue;  // A single window is staged as its taps alone.
    axis.taps = (axis.taps - 1) * axis.dilation + 1;
    axis.dilation = 1;
  }
  return conv;
}

Conv output_grad_as_input(const Conv& conv) {
  Conv pointwise = conv;
  pointwise.input = conv.output;
  pointwise.in_channels = conv.out_channels;
  if (conv.pass == Pass::weight_grad) pointwise.prologue = {};
  for (Axis& axis : pointwise.axes) axis = {axis.output, axis.output};
  return pointwise;
}

Block pointwise_block(const Box& cells) {
  const auto& [z, y, x] = cells.axes;
  return {cells, cells, {1, 1, 1}, {z.size(), y.size(), x.size()}};
}

template <class Real>
Unfolding<Real>::Unfolding(const Conv& conv, ConvBuffer tensor, TermOrder order,
                           bool vectors_of_positions)
    : conv_(conv),
      tensor_(tensor),
      order_(order),
      planar_(vectors_of_positions || !order.taps_outer || conv.in_channels == 1) {}

template <class Real>
void Unfolding<Real>::reserve(Workspace& workspace, const Block& largest, Index channels) {
  const Index rows = planar_ ? channels : largest.input.cells();
  staged_ = workspace.per_worker<Real>(rows * pitch(largest, channels) + kSpare);
}

// Unpadded cells let a row of taps be read as one stretch.
template <class Real>
Index Unfolding<Real>::pitch(const Block& block, Index channels) const {
  if (planar_) return spread_pitch<Real>(block.input.cells() + kMostLanes);
  return conv_.taps() > 1 || channels < kMostLanes ? channels : spread_pitch<Real>(channels);
}

template <class Real>
std::optional<Operand> Unfolding<Real>::in_place(const Block& block, Range channels) const {
  if (conv_.prologue.any()) return {};
  const Strides& strides = conv_.input;
  Index origin = block.input.batch.begin * strides.batch + channels.begin * strides.channel;
  Index dilations[kAxes];
  for (int a = 0; a < kAxes; ++a) {
    const Axis& axis = conv_.axes[a];
    const Index first = block.output.axes[a].origin, last = first + block.outputs[a] - 1;
    if (axis.source(first, 0) < 0 || axis.source(last, axis.taps - 1) >= axis.input) return {};
    origin += axis.source(first, 0) * strides.spatial[a];
    dilations[a] = axis.dilation;
  }
  NestedOffsets positions(origin);
  for (int a = kAxes - 1; a >= 0; --a) {
    positions.add_loop(block.outputs[a], strides.spatial[a], conv_.axes[a].stride);
  }
  positions.add_loop(block.input.batch.size(), strides.batch);
  const NestedOffsets terms =
      order_.term_offsets(conv_, channels.size(), strides.channel, strides.spatial, dilations);
  if (!positions.evenly_spaced() || !terms.evenly_spaced()) return {};
  const double values = 1.0 * conv_.batch * conv_.groups * conv_.in_channels * conv_.input_cells();
  std::vector<Index> unused;
  return Operand{nullptr, conv_.dtype, positions.offsets(unused), terms.offsets(unused),
                 is_far(conv_.caches, values * element_size(conv_.dtype))};
}

template <class Real>
Operand Unfolding<Real>::describe(const Block& block, Range channels, Tables& tables) const {
  if (const auto operand = in_place(block, channels)) return *operand;
  const Index apart = pitch(block, channels.size()), cell = planar_ ? 1 : apart;
  NestedOffsets positions;
  Index taps[kAxes];
  for (int a = kAxes - 1; a >= 0; --a) {
    positions.add_loop(block.outputs[a], block.input.stride(a) * cell, block.jumps[a]);
    const Axis& axis = conv_.axes[a];
    taps[a] = block.tap_cells(a) * cell * (axis.output == 1 ? 1 : axis.dilation);
  }
  positions.add_loop(block.input.batch.size(), block.input.cell(1, 0, 0, 0) * cell);
  return {
      nullptr, kRealType<Real>, positions.offsets(tables.positions),
      order_.term_offsets(conv_, channels.size(), planar_ ? apart : 1, taps).offsets(tables.terms)};
}

template <class Real>
Operand Unfolding<Real>::fetch(const Driver<Real>& driver, const Buffers& buffers,
                               const Launch& launch, int worker, const Block& block, Range channels,
                               Tables& tables) const {
  if (auto operand = in_place(block, channels)) {
    operand->data = buffers[tensor_];
    return *operand;
  }
  const Staged<Real> staged{driver.workspace.at(staged_, launch, worker),
                            pitch(block, channels.size()), planar_};
  Region::input(conv_, block, Zeros::all)
      .fetch(driver.kernels, buffers, tensor_, channels, staged, false);
  Operand operand = describe(block, channels, tables);
  operand.data = staged.data;
  return operand;
}

template <class Real>
void Unfolding<Real>::anticipate(Lookahead& lookahead, const Buffers& buffers, const Block& block,
                                 Range channels, Index depth, bool over_positions) const {
  if (auto operand = in_place(block, channels)) {
    operand->data = buffers[tensor_];
    Index& count = (over_positions ? operand->lines : operand->depth).count;
    count = std::min(count, depth);
    return operand->anticipate(lookahead);
  }
  const double fit =
      kPrefetchedCacheShare * core_cache_bytes(conv_.caches) / sizeof(Real) / block.input.cells();
  channels.end = channels.begin + static_cast<Index>(std::clamp<double>(fit, 1, channels.size()));
  Region::input(conv_, block, Zeros::none).anticipate(lookahead, buffers[tensor_], channels);
}

template <class Real>
double Unfolding<Real>::cycles(const Kernels<Real>& kernels, const Block& block, Range channels,
                               const Traffic& traffic) const {
  if (!in_place(block, channels)) {
    return copy_cycles(kernels, conv_, conv_.input, traffic, channels.size(), planar_);
  }
  return kInPlaceShare *
         copy_cycles(kernels, conv_, conv_.input, traffic, channels.size(), is_planar(conv_.input));
}

template class Unfolding<float>;
template class Unfolding<double>;

}  // namespace dilconv::cpu
