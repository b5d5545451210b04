#include "cpu/conv/staging/staging.h"

#include <utility>

#include "cpu/conv/output_classes.h"
#include "cpu/runtime/caches.h"

namespace dilconv::cpu {
namespace {

constexpr Index kLineBytes = 64;
constexpr Index kTransformedValues = 2048;

// The same slots, in as few and as long inner runs as possible.
Lattice longest_runs(const Lattice& lattice) {
  if (lattice.inner_count == 1) {
    return {lattice.origin, lattice.outer_count, lattice.outer_step, 1, 0};
  }
  if (lattice.inner_count * lattice.inner_step == lattice.outer_step) {
    return {lattice.origin, lattice.size(), lattice.inner_step, 1, 0};
  }
  return lattice;
}

// Calls visit(slot, position) for the slots that lie in [0, size).
template <class Visit>
void for_each_inside(const Lattice& lattice, Index size, const Visit& visit) {
  for (Index j = 0, slot = 0; j < lattice.outer_count; ++j) {
    for (Index i = 0; i < lattice.inner_count; ++i, ++slot) {
      const Index position = lattice.origin + j * lattice.outer_step + i * lattice.inner_step;
      if (0 <= position && position < size) visit(slot, position);
    }
  }
}

struct Dimension {
  Index count, stride, pitch;
};

template <class Real, class Copy>
void for_each_weight_patch(const StagedWeights<Real>& part, const Conv& conv, char* weight,
                           const Copy& copy) {
  Index offset = part.offset;
  Real* data = part.data;
  Dimension dimensions[kAxes + 1] = {{part.inputs, conv.weight.channel, part.input_pitch}};
  for (int a = 0; a < kAxes; ++a) {
    Dimension& taps =
        dimensions[a + 1] = {part.taps[a].size(), conv.weight.spatial[a], part.tap_pitches[a]};
    offset += part.taps[a].begin * taps.stride;
    if (taps.stride < 0) {
      offset += (taps.count - 1) * taps.stride;
      data += (taps.count - 1) * taps.pitch;
      taps = {taps.count, -taps.stride, -taps.pitch};
    }
    Dimension& outer = dimensions[a];
    if (taps.count == 1 ||
        (outer.stride == taps.count * taps.stride && outer.pitch == taps.count * taps.pitch)) {
      if (taps.count == 1) taps = {1, outer.stride, outer.pitch};
      taps.count *= std::exchange(outer.count, 1);
    }
  }
  // A patch's rows follow the dimension that is closest together in the weight.
  std::sort(std::begin(dimensions), std::end(dimensions), [](const auto& a, const auto& b) {
    return (a.count == 1) != (b.count == 1) ? a.count == 1 : a.stride > b.stride;
  });
  const auto& [first, second, third, rows] = dimensions;
  const Patch patch{rows.count, part.lanes, rows.stride, part.lane_stride, rows.pitch, true};
  const int bytes = element_size(conv.dtype);
  for (Index i = 0; i < first.count; ++i) {
    for (Index j = 0; j < second.count; ++j) {
      for (Index k = 0; k < third.count; ++k) {
        copy(weight + (offset + i * first.stride + j * second.stride + k * third.stride) * bytes,
             data + i * first.pitch + j * second.pitch + k * third.pitch, patch);
      }
    }
  }
}

char* as_bytes(const void* tensor) { return static_cast<char*>(const_cast<void*>(tensor)); }

}  // namespace

bool lies_far(const Conv& conv, ConvBuffer tensor) {
  if (!conv.fetches_ahead) return false;
  const double values = tensor == kInput ? 1.0 * conv.in_channels * conv.input_cells()
                                         : 1.0 * conv.out_channels * conv.output_cells();
  const double bytes = values * conv.batch * conv.groups * element_size(conv.dtype);
  // The processor foresees no sub-grid, so those are worth it from any cache.
  return (conv.dilated() ? is_far : is_past_near_caches)(conv.caches, bytes);
}

Region::Region(const Conv& conv, const Strides& strides, Index Axis::* size, const Box& box,
               Zeros zeros)
    : dtype_(conv.dtype),
      strides_(strides),
      prologue_(size == &Axis::input ? conv.prologue : Prologue{}),
      channels_(conv.groups * conv.in_channels) {
  const bool joins_samples = !(size == &Axis::input ? prologue_.per_sample : conv.epilogue.moments);
  far_ = lies_far(conv, size == &Axis::input ? kInput : kOutput);
  const Lattice row = longest_runs(box.axes[2]);
  const Index width = conv.axes[2].*size;
  step_ = strides.spatial[2] * (row.inner_step < width ? row.inner_step : 1);
  std::vector<Run> row_runs;
  for (Index j = 0; j < row.outer_count; ++j) {
    const Index origin = row.origin + j * row.outer_step;
    const Range inside = steps_inside(origin, row.inner_step, row.inner_count, width);
    if (inside.empty()) continue;
    row_runs.push_back({(origin + inside.begin * row.inner_step) * strides.spatial[2],
                        j * row.inner_count + inside.begin, inside.size()});
  }

  // Whole rows that follow each other in the tensor, as they do in the box, are taken as one.
  const Lattice column = longest_runs(box.axes[1]);
  const Range rows =
      steps_inside(column.origin, column.inner_step, column.inner_count, conv.axes[1].*size);
  const bool rows_touch = row_runs.size() == 1 && row_runs[0].count == box.row &&
                          column.outer_count == 1 && rows.size() > 1 &&
                          column.inner_step * strides.spatial[1] == box.row * step_;
  if (rows_touch) row_runs[0].count *= rows.size();

  runs_.reserve(box.cells() / (rows_touch ? box.stride(0) : box.row) * row_runs.size());
  Index done = 0;
  const auto zero_until = [&](Index cell) {
    if (zeros == Zeros::none || cell <= done) return;
    if (gaps_.empty() || gaps_.back().end != done) gaps_.push_back({done, done});
    done = gaps_.back().end = cell;
  };
  const auto add_row = [&](Index offset, Index cell, Index sample) {
    if (zeros != Zeros::all) done = cell;
    for (const Run& part : row_runs) {
      const Run run{offset + part.offset, cell + part.cell, part.count, sample};
      zero_until(run.cell);
      done = run.cell + run.count;
      Run* last = runs_.empty() ? nullptr : &runs_.back();
      if (last && (joins_samples || last->sample == sample) &&
          last->cell + last->count == run.cell &&
          last->offset + last->count * step_ == run.offset) {
        last->count += run.count;
      } else {
        runs_.push_back(run);
      }
    }
    zero_until(cell + box.row);
  };
  for (Index n = box.batch.begin; n < box.batch.end; ++n) {
    for_each_inside(box.axes[0], conv.axes[0].*size, [&](Index z_slot, Index z) {
      const auto add_row_at = [&](Index y_slot, Index y) {
        add_row(n * strides.batch + z * strides.spatial[0] + y * strides.spatial[1],
                box.cell(n - box.batch.begin, z_slot, y_slot, 0), n);
      };
      rows_touch ? add_row_at(rows.begin, column.at(rows.begin))
                 : for_each_inside(box.axes[1], conv.axes[1].*size, add_row_at);
    });
  }
  if (zeros == Zeros::all) zero_until(box.cells());
  one_run_ = runs_.size() == 1 && runs_[0].count == box.cells();
  viewable_ = one_run_ && !prologue_.any() && conv.holds_vectors(strides);
}

void Region::anticipate(Lookahead& lookahead, const void* tensor, Range channels) const {
  if (!far_) return;
  const Index bytes = element_size(dtype_);
  const bool by_planes = strides_.quads || is_planar(strides_);
  const Index per_plane = strides_.quads ? 4 : by_planes ? 1 : channels.size();
  const Index planes = ceil_div(channels.size(), per_plane);
  const Index cell_bytes = (by_planes ? per_plane : (per_plane - 1) * strides_.channel + 1) * bytes;
  const Index step = step_ * bytes, plane_step = strides_.channel * bytes;
  const char* const first = as_bytes(tensor) + strides_.channel_offset(channels.begin) * bytes;
  if (step > cell_bytes + kLineBytes) {
    for (Index plane = 0; plane < planes; ++plane) {
      for (const Run& run : runs_) {
        lookahead.add(first + plane * plane_step + run.offset * bytes, cell_bytes, run.count, step);
      }
    }
    return;
  }
  // Runs that only the padding keeps apart are one stretch of memory.
  for (auto run = runs_.begin(); run != runs_.end();) {
    const Index begin = run->offset * bytes;
    Index end = begin;
    for (; run != runs_.end() && Range{begin, end + kLineBytes}.contains(run->offset * bytes);
         ++run) {
      end = run->offset * bytes + (run->count - 1) * step + cell_bytes;
    }
    lookahead.add(first + begin, end - begin, planes, plane_step);
  }
}

void Region::add_moments(const Kernels<float>& kernels, Moments& moments, const void* tensor,
                         Range channels) const {
  constexpr Index kMostChannels = 128;
  const bool planar = strides_.channel != 1;
  for (Index c = channels.begin; c < channels.end; c += kMostChannels) {
    const Index count = std::min(kMostChannels, channels.end - c);
    for (auto run = runs_.begin(); run != runs_.end();) {
      std::pair<double, double> sums[kMostChannels];
      const Index sample = run->sample;
      for (; run != runs_.end() && run->sample == sample; ++run) {
        const float* const values =
            static_cast<const float*>(tensor) + run->offset + c * strides_.channel;
        if (!planar || step_ == 1) {
          kernels.add_moments[planar](sums, values, run->count, planar ? strides_.channel : step_,
                                      count);
          continue;
        }
        for (Index i = 0; i < count; ++i) {
          kernels.add_moments[0](sums + i, values + i * strides_.channel, run->count, step_, 1);
        }
      }
      moments.add(sample, c, std::span(sums).first(count));
    }
  }
}

void anticipate_block(Lookahead& lookahead, const Conv& conv, const Buffers& buffers,
                      const Blocking& blocking, Index index, Range ins, Range grads) {
  const bool far_grads = !grads.empty() && lies_far(conv, kOutput),
             far_inputs = lies_far(conv, kInput);
  if (index >= blocking.count() || !(far_inputs || far_grads)) return;
  const Block block = without_padding(conv, blocking.block(index));
  if (far_inputs)
    Region::input(conv, block, Zeros::none).anticipate(lookahead, buffers[kInput], ins);
  if (!far_grads) return;
  Region::output(conv, conv.output, block).anticipate(lookahead, buffers[kOutput], grads);
}

template <class Real, class Copy>
void Region::for_each_patch(int lanes, char* tensor, Range channels, const Staged<Real>& staged,
                            const Copy& copy) const {
  const int bytes = element_size(dtype_);
  const Index channel_stride = strides_.quads ? 1 : strides_.channel;
  // Follow the tensor's memory: a few planes at a time, or all channels of a run at a time.
  const bool plane_by_plane = strides_.quads || is_planar(strides_);
  const Index most = !plane_by_plane ? staged.slice : staged.planar ? channels.size() : lanes;
  // Zeros after a cell's channels must not land on values that are already staged.
  const bool fill = !strides_.quads && (staged.pitch % lanes == 0 || channels.size() <= lanes);
  const auto copy_runs = [&](const Run* begin, const Run* end) {
    for (Index c = channels.begin, count; c < channels.end; c += count) {
      count = std::min(channels.end - c, strides_.quads ? 4 - c % 4 : most);
      if (!staged.planar)
        count = std::min(count, staged.slice - (c - channels.begin) % staged.slice);
      char* const from = tensor + strides_.channel_offset(c) * bytes;
      Real* const to = staged.at(0, c - channels.begin);
      for (const Run* run = begin; run != end; ++run) {
        if (staged.planar) {
          copy(from + run->offset * bytes, to + run->cell,
               Patch{count, run->count, channel_stride, step_, staged.pitch, true}, c, *run);
        } else {
          const Index next =
              run + 1 != end ? run[1].offset : begin->offset + count * channel_stride;
          copy(from + run->offset * bytes, to + run->cell * staged.pitch,
               Patch{run->count, count, step_, channel_stride, staged.pitch, fill,
                     next - run->offset},
               c, *run);
        }
      }
    }
  };
  if (plane_by_plane || most >= channels.size()) {
    return copy_runs(runs_.data(), runs_.data() + runs_.size());
  }
  constexpr Index kCellsInFlight = 32;
  for (const Run& run : runs_) {
    for (Index i = 0; i < run.count; i += kCellsInFlight) {
      const Run part{run.offset + i * step_, run.cell + i, std::min(kCellsInFlight, run.count - i),
                     run.sample};
      copy_runs(&part, &part + 1);
    }
  }
}

template <class Real>
void Region::load(const Kernels<Real>& kernels, const void* tensor, Range channels,
                  const Staged<Real>& staged) const {
  const auto load_patch = kernels.load[static_cast<int>(dtype_)];
  for_each_patch(kernels.lanes, as_bytes(tensor), channels, staged,
                 [&](char* from, Real* to, const Patch& patch, Index, const Run&) {
                   load_patch(from, to, patch);
                 });
  zero_gaps(kernels, channels.size(), staged);
}

template <class Real>
void Region::load_input(const Kernels<Real>& kernels, const Buffers& buffers, Range channels,
                        const Staged<Real>& staged) const {
  if (!prologue_.any()) return load(kernels, buffers[kInput], channels, staged);
  const auto load_patch = kernels.load[static_cast<int>(dtype_)];
  const auto load_and_transform = [&](char* from, Real* to, const Patch& patch, Index channel,
                                      const Run& run) {
    // A few rows at a time, so that they are still in the nearest cache.
    const Index most = round_up(ceil_div(kTransformedValues, patch.columns), kernels.lanes);
    for (Index r = 0; r < patch.rows; r += most) {
      Patch part = patch;
      part.rows = std::min(most, patch.rows - r);
      if (r + most < patch.rows) part.next = most * patch.row_stride;
      load_patch(from + r * patch.row_stride * element_size(dtype_), to + r * patch.pitch, part);
      const Index first = channel + (staged.planar ? r : 0);
      const Index in_row = first + (prologue_.per_sample ? run.sample * channels_ : 0);
      const auto at = [&](ConvBuffer buffer, Index place) {
        return buffers[buffer] ? static_cast<const Real*>(buffers[buffer]) + place : nullptr;
      };
      kernels.transform_input(
          {at(kInputScale, in_row), at(kInputShift, in_row), at(kInputCentre, in_row),
           at(kInputSlopes, first), at(kInputGains, first), staged.planar, prologue_.activation,
           static_cast<Real>(prologue_.negative_slope)},
          to + r * patch.pitch, part);
    }
  };
  for_each_patch(kernels.lanes, as_bytes(buffers[kInput]), channels, staged, load_and_transform);
  zero_gaps(kernels, channels.size(), staged);
}

template <class Real>
void Region::zero_gaps(const Kernels<Real>& kernels, Index channels,
                       const Staged<Real>& staged) const {
  for (Index c = 0; c < channels; c += staged.slice) {
    Real* const data = staged.at(0, c);
    const Index width = round_up(std::min(staged.slice, channels - c), kernels.lanes);
    for (const Range& gap : gaps_) {
      if (staged.planar) {
        kernels.zero(data + gap.begin, channels, staged.pitch, gap.size());
      } else if (width >= staged.pitch) {
        kernels.zero(data + gap.begin * staged.pitch, 1, 0, gap.size() * staged.pitch);
      } else {
        kernels.zero(data + gap.begin * staged.pitch, gap.size(), staged.pitch, width);
      }
    }
  }
}

template <class Real>
void Region::store(const Kernels<Real>& kernels, void* tensor, Range channels,
                   const Staged<Real>& staged) const {
  const auto store_patch = kernels.store[static_cast<int>(dtype_)];
  for_each_patch(kernels.lanes, as_bytes(tensor), channels, staged,
                 [&](char* to, Real* from, const Patch& patch, Index, const Run&) {
                   store_patch(to, from, patch);
                 });
}

template <class Real>
void StagedWeights<Real>::anticipate(Lookahead& lookahead, const Conv& conv,
                                     const void* weight) const {
  const Index bytes = element_size(conv.dtype);
  Index first = offset;
  std::array<Dimension, kAxes + 2> dimensions{
      {{lanes, lane_stride, 0}, {inputs, conv.weight.channel, 0}}};
  for (int a = 0; a < kAxes; ++a) {
    const Index stride = conv.weight.spatial[a];
    dimensions[a + 2] = {taps[a].size(), std::abs(stride), 0};
    first += (stride < 0 ? taps[a].end - 1 : taps[a].begin) * stride;
  }
  std::ranges::sort(dimensions, {}, &Dimension::stride);
  // Near dimensions join into one stretch. Usual layouts leave at most two others.
  Index stretch = 1;
  Dimension apart[2] = {{1, 0, 0}, {1, 0, 0}}, *next = apart;
  for (const Dimension& dimension : dimensions) {
    if (dimension.count == 1) continue;
    if (dimension.stride <= stretch + kLineBytes / bytes) {
      stretch += (dimension.count - 1) * dimension.stride;
    } else if (next != std::end(apart)) {
      *next++ = dimension;
    }
  }
  for (Index i = 0; i < apart[1].count; ++i) {
    lookahead.add(as_bytes(weight) + (first + i * apart[1].stride) * bytes, stretch * bytes,
                  apart[0].count, apart[0].stride * bytes);
  }
}

template <class Real>
void StagedWeights<Real>::load(const Kernels<Real>& kernels, const Conv& conv,
                               const void* weight) const {
  for_each_weight_patch(*this, conv, as_bytes(weight), kernels.load[static_cast<int>(conv.dtype)]);
}

template <class Real>
void StagedWeights<Real>::store(const Kernels<Real>& kernels, const Conv& conv,
                                void* weight) const {
  for_each_weight_patch(*this, conv, as_bytes(weight), kernels.store[static_cast<int>(conv.dtype)]);
}

template void Region::load(const Kernels<float>&, const void*, Range, const Staged<float>&) const;
template void Region::load(const Kernels<double>&, const void*, Range, const Staged<double>&) const;
template void Region::load_input(const Kernels<float>&, const Buffers&, Range,
                                 const Staged<float>&) const;
template void Region::load_input(const Kernels<double>&, const Buffers&, Range,
                                 const Staged<double>&) const;
template void Region::store(const Kernels<float>&, void*, Range, const Staged<float>&) const;
template void Region::store(const Kernels<double>&, void*, Range, const Staged<double>&) const;
template struct StagedWeights<float>;
template struct StagedWeights<double>;

}  // namespace dilconv::cpu
