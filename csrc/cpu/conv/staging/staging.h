// Copies between tensors and the cache-sized buffers that kernels work on. It hides a tensor's
// strides and stored type, so every algorithm takes all of them.
#pragma once

#include <vector>

#include "cpu/conv/blocking.h"
#include "cpu/conv/conv_kernels.h"
#include "cpu/runtime/moments.h"

namespace dilconv::cpu {

// A buffer of a Box's cells for some channels.
template <class Real>
struct Staged {
  Real* data;
  // Planar: from channel to channel, with a vector to spare. Otherwise: from cell to cell, with
  // the channels adjacent and padded to whole vectors, or (to load only) unpadded with a vector to
  // spare after the last cell.
  Index pitch;
  bool planar = false;
  // Otherwise too: channels come in slices of this many, `slice_stride` apart.
  Index slice = Index{1} << 62;
  Index slice_stride = 0;

  Real* at(Index cell, Index channel) const {
    return planar ? data + channel * pitch + cell
                  : data + channel / slice * slice_stride + cell * pitch + channel % slice;
  }
  Staged moved_to(Real* other) const { return {other, pitch, planar, slice, slice_stride}; }
};

// Whether kInput or kOutput is large enough to be worth prefetching.
bool lies_far(const Conv& conv, ConvBuffer tensor);

// The cells outside the tensor that a load zeroes. It leaves the others undefined.
enum class Zeros { none, in_live_rows, all };

// Where a Box lies in a tensor, as runs of evenly spaced cells.
class Region {
 public:
  static Region input(const Conv& conv, const Block& block, Zeros zeros) {
    return {conv, conv.input, &Axis::input, block.input, zeros};
  }
  // In the output, or a tensor of its shape.
  static Region output(const Conv& conv, const Strides& strides, const Block& block,
                       Zeros zeros = Zeros::none) {
    return {conv, strides, &Axis::output, block.output, zeros};
  }
  Region() = default;

  template <class Real>
  void load(const Kernels<Real>&, const void* tensor, Range channels, const Staged<Real>&) const;
  // A load of kInput through the problem's prologue.
  template <class Real>
  void load_input(const Kernels<Real>&, const Buffers&, Range channels, const Staged<Real>&) const;
  template <class Real>
  void store(const Kernels<Real>&, void* tensor, Range channels, const Staged<Real>&) const;

  // The tensor itself in place of a copy, if it is laid out as one. Its channels are not padded.
  template <class Real>
  std::optional<Staged<Real>> view(void* tensor, Range channels) const {
    if (!viewable_) return {};
    return Staged<Real>{static_cast<Real*>(tensor) + runs_[0].offset + channels.begin, step_};
  }
  // Where the Box's cells are, if they all lie in the tensor and are evenly spaced.
  std::optional<Cells> as_one_run() const {
    if (!one_run_) return {};
    return Cells{runs_[0].offset, step_, runs_[0].count};
  }
  // The view, if one is wanted and there is one, or else `staged`, loaded.
  template <class Real>
  Staged<Real> fetch(const Kernels<Real>& kernels, const Buffers& buffers, ConvBuffer tensor,
                     Range channels, const Staged<Real>& staged, bool wants_view) const {
    if (wants_view && viewable_) return *view<Real>(buffers[tensor], channels);
    tensor == kInput ? load_input(kernels, buffers, channels, staged)
                     : load(kernels, buffers[tensor], channels, staged);
    return staged;
  }

  // A store through the epilogue. `sums` is not planar.
  template <class Real>
  void finish(const Kernels<Real>& kernels, const Finish<Real>& finish, Range channels,
              const Staged<Real>& sums) const {
    for (const Run& run : runs_) {
      for (Index c = 0; c < channels.size(); c += sums.slice) {
        const Index first = channels.begin + c;
        kernels.finish[static_cast<int>(dtype_)](
            finish, sums.at(run.cell, c), sums.pitch, {run.offset, step_, run.count},
            {first, std::min(channels.end, first + sums.slice)});
      }
    }
  }

  // Applies an activation to whole vectors of adjacent channels, in the tensor itself.
  template <class Real>
  void activate(const Kernels<Real>& kernels, const Finish<Real>& finish, Range channels) const {
    for (const Run& run : runs_) {
      kernels.activate_rows(finish.activation, finish.slope,
                            static_cast<Real*>(finish.output) + run.offset + channels.begin,
                            run.count, step_, channels.size());
    }
  }

  // Adds what a float32 tensor holds there.
  void add_moments(const Kernels<float>&, Moments&, const void* tensor, Range channels) const;

  // Lists the memory that a load or store will touch, unless the tensor is small enough to be near.
  void anticipate(Lookahead& lookahead, const void* tensor, Range channels) const;

  // Calls visit(first cell, count) for the cells that lie in the tensor.
  template <class Visit>
  void for_each_run(const Visit& visit) const {
    for (const Run& run : runs_) visit(run.cell, run.count);
  }

  // The same, as visit(first cell, its place in the tensor).
  template <class Visit>
  void for_each_stretch(const Visit& visit) const {
    for (const Run& run : runs_) visit(run.cell, Cells{run.offset, step_, run.count});
  }

 private:
  struct Run {
    Index offset, cell, count;
    Index sample = 0;  // of its first cell
  };

  Region(const Conv& conv, const Strides& strides, Index Axis::* size, const Box& box, Zeros zeros);
  template <class Real, class Copy>
  void for_each_patch(int lanes, char* tensor, Range channels, const Staged<Real>&,
                      const Copy& copy) const;
  template <class Real>
  void zero_gaps(const Kernels<Real>&, Index channels, const Staged<Real>&) const;

  DType dtype_{};
  Strides strides_;
  Prologue prologue_;
  Index channels_ = 0;  // of the input
  bool far_ = false, one_run_ = false, viewable_ = false;
  Index step_ = 0;  // elements between the cells of a run
  std::vector<Run> runs_;
  std::vector<Range> gaps_;
};

// Lists the inputs, and any output gradients, that a block reads, unless it is past the last. Tasks
// run in order, so a worker's next block is most often the following one.
void anticipate_block(Lookahead& lookahead, const Conv& conv, const Buffers& buffers,
                      const Blocking& blocking, Index index, Range ins, Range grads = {});

// Part of a weight, staged with `lanes` adjacent and padded to whole vectors.
template <class Real>
struct StagedWeights {
  Index offset;              // in the weight, of the first lane and input channel, at tap 0
  Index lanes, lane_stride;  // output channels, or groups
  Index inputs;
  Range taps[kAxes];
  Real* data;
  Index input_pitch;
  Index tap_pitches[kAxes];

  // All taps of some channels of one group, as [tap][input channel][width].
  static StagedWeights of(const Conv& conv, Index group, Range outs, Range ins, Real* data,
                          Index width, Index tap_pitch) {
    const Axis* axes = conv.axes;
    const Strides& weight = conv.weight;
    return {group * conv.weight_group + outs.begin * weight.batch + ins.begin * weight.channel,
            outs.size(),
            weight.batch,
            ins.size(),
            {{0, axes[0].taps}, {0, axes[1].taps}, {0, axes[2].taps}},
            data,
            width,
            {tap_pitch * axes[2].taps * axes[1].taps, tap_pitch * axes[2].taps, tap_pitch}};
  }

  void anticipate(Lookahead&, const Conv&, const void* weight) const;
  void load(const Kernels<Real>&, const Conv&, const void* weight) const;
  void store(const Kernels<Real>&, const Conv&, void* weight) const;
};

}  // namespace dilconv::cpu
