// The last step of every forward algorithm: the epilogue on a block's sums, then the store.
//
// The epilogue has two parts. Its Scaling is the scale, the bias, the side input and a clamp, which
// stands for ReLU and ReLU6. Any other activation follows. A driver takes the first route open to
// it:
//
//   if it gets a       its product                                       and then it calls
//   tile_scaling()     scales in registers and stores in the output      activate_in_place()
//   staged_scaling()   scales in registers and stores in a staged copy   write_scaled()
//   neither            stores plain sums in a staged copy                write()
#pragma once

#include <cmath>
#include <limits>

#include "cpu/conv/staging/staging.h"

namespace dilconv::cpu {

constexpr int kRelu6Ceiling = 6;

// Whether the Scaling's clamp stands for the activation. It cannot if the activation's argument is
// to be stored too.
inline bool activation_is_clamp(const Conv& conv, const Buffers& buffers) {
  const Activation activation = conv.epilogue.activation;
  return !buffers[kPreactivation] &&
         (activation == Activation::relu || activation == Activation::relu6);
}

// Whether the Scaling changes the sums at all.
inline bool has_scaling(const Conv& conv, const Buffers& buffers) {
  return activation_is_clamp(conv, buffers) || conv.epilogue.conv_scale != 1 || buffers[kBias] ||
         buffers[kSide] || buffers[kConvScale];
}

inline bool has_epilogue(const Conv& conv, const Buffers& buffers) {
  return has_scaling(conv, buffers) || buffers[kPreactivation] ||
         conv.epilogue.activation != Activation::none;
}

// Whether Kernels::finish can do the epilogue and the store in one pass. It needs a channels-last
// output, and any side input with the same strides.
inline bool can_finish(const Conv& conv, const Buffers& buffers) {
  return conv.output.channel == 1 && !conv.output.quads &&
         (!buffers[kSide] || conv.side_lies_as_output());
}

// A call's epilogue, as kernels take it. Its Scaling and its activation hold whether or not
// can_finish() does.
template <class Real>
Finish<Real> finish_of(const Conv& conv, const Buffers& buffers, bool integer_sums = false) {
  constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
  const auto reals = [&](ConvBuffer buffer) { return static_cast<Real*>(buffers[buffer]); };
  const auto value_or = [&](ConvBuffer buffer, double otherwise) {
    return buffers[buffer] ? *reals(buffer) : static_cast<Real>(otherwise);
  };
  const Epilogue& epilogue = conv.epilogue;
  const bool clamps = activation_is_clamp(conv, buffers);
  const bool has_ceiling = clamps && epilogue.activation == Activation::relu6;
  return {.output = buffers[kOutput],
          .side = buffers[kSide],
          .preactivation = buffers[kPreactivation],
          .scaling = {.scales = reals(kConvScale),
                      .bias = reals(kBias),
                      .scale = static_cast<Real>(epilogue.conv_scale),
                      .side_scale = value_or(kSideScale, epilogue.side_scale),
                      .lowest = clamps ? 0 : -kInfinity,
                      .highest = has_ceiling ? kRelu6Ceiling : kInfinity,
                      .integer_sums = integer_sums,
                      .side_last = epilogue.side_after_activation},
          .activation = clamps ? Activation::none : epilogue.activation,
          .slope = value_or(kSlope, epilogue.negative_slope)};
}

// Whether a side input must wait for a step that follows the Scaling, and so cannot be part of it.
template <class Real>
bool adds_side_separately(const Finish<Real>& finish) {
  return finish.side && finish.scaling.side_last && !finish.only_scales();
}

// What a product applies to its registers in order to store them straight in the output. None if
// the epilogue or the stored type rules that out.
template <class Real>
std::optional<TileScaling<Real>> tile_scaling(const Conv& conv, const Buffers& buffers) {
  const Finish<Real> finish = finish_of<Real>(conv, buffers);
  if (!conv.holds_reals() || finish.preactivation || adds_side_separately(finish)) return {};
  if (finish.side && !conv.side_lies_as_output()) return {};
  return TileScaling<Real>{.scaling = finish.scaling,
                           .clamps = activation_is_clamp(conv, buffers),
                           .adds_side = finish.side != nullptr,
                           .side_distance = reinterpret_cast<std::uintptr_t>(finish.side) -
                                            reinterpret_cast<std::uintptr_t>(finish.output)};
}

// The same, for a product whose rows are `row_length` adjacent outputs. An activation works on
// whole vectors, so it rules out a row that ends within one.
template <class Real>
std::optional<TileScaling<Real>> tile_scaling(const Conv& conv, const Buffers& buffers,
                                              Index row_length, int lanes) {
  const bool activates = finish_of<Real>(conv, buffers).activation != Activation::none;
  return activates && row_length % lanes != 0 ? std::nullopt : tile_scaling<Real>(conv, buffers);
}

// What a product applies to its registers as it stores them in a staged copy. None if there is
// nothing to apply, or a side input, which is not laid out as that copy is.
template <class Real>
std::optional<TileScaling<Real>> staged_scaling(const Conv& conv, const Buffers& buffers) {
  if (buffers[kSide] || !has_scaling(conv, buffers)) return {};
  return tile_scaling<Real>(conv, buffers);
}

// Completes the outputs of one block, a range of channels at a time.
template <class Real>
class OutputWriter {
 public:
  // A side input is staged in `side_buffer`, which has room for as many values as the sums.
  OutputWriter(const Kernels<Real>& kernels, const Conv& conv, const Buffers& buffers,
               const Block& block, Real* side_buffer)
      : kernels_(kernels),
        conv_(conv),
        buffers_(buffers),
        cells_(block.output.cells()),
        output_(Region::output(conv, conv.output, block)),
        side_(buffers[kSide] ? Region::output(conv, conv.side, block) : Region()),
        side_buffer_(side_buffer) {}

  // Adds the outputs and the side input to what will be prefetched.
  void anticipate(Lookahead& lookahead, Range channels) const {
    side_.anticipate(lookahead, buffers_[kSide], channels);
    output_.anticipate(lookahead, buffers_[kOutput], channels);
  }

  const Region& region() const { return output_; }

  // For channels-last outputs that were stored through a tile_scaling().
  void activate_in_place(Range channels) const {
    const Finish<Real> finish = finish_of<Real>(conv_, buffers_);
    if (finish.activation != Activation::none) output_.activate(kernels_, finish, channels);
    add_moments(channels);
  }

  // Adds stored outputs to the sums behind each channel's mean and variance, if those are wanted.
  // The three routes end in this. A driver that completes its outputs by itself calls it instead.
  void add_moments([[maybe_unused]] Range channels) const {
    if constexpr (std::is_same_v<Real, float>) {
      auto* const moments = static_cast<Moments*>(buffers_[kMoments]);
      if (moments) output_.add_moments(kernels_, *moments, buffers_[kOutput], channels);
    }
  }

  // For sums that were staged through a staged_scaling(), which it overwrites.
  void write_scaled(Range channels, const Staged<Real>& sums) const {
    activate(channels, sums, finish_of<Real>(conv_, buffers_));
    store(buffers_[kOutput], channels, sums);
    add_moments(channels);
  }

  // For plain sums, which it overwrites. With `integer_sums` their bits are int32 values.
  void write(Range channels, const Staged<Real>& sums, bool integer_sums = false) const {
    const Finish<Real> finish = finish_of<Real>(conv_, buffers_, integer_sums);
    if (!sums.planar && has_epilogue(conv_, buffers_) && can_finish(conv_, buffers_)) {
      output_.finish(kernels_, finish, channels, sums);
      return add_moments(channels);
    }
    // Otherwise each step is a pass over the staged sums.
    const bool side_waits = adds_side_separately(finish);
    if (integer_sums || has_scaling(conv_, buffers_)) {
      scale_and_add(channels, sums, finish.scaling, buffers_[kSide] && !side_waits);
    }
    if (buffers_[kPreactivation]) store(buffers_[kPreactivation], channels, sums);
    activate(channels, sums, finish);
    if (side_waits) add_side(channels, sums, finish.scaling.side_scale);
    store(buffers_[kOutput], channels, sums);
    add_moments(channels);
  }

 private:
  void activate(Range channels, const Staged<Real>& sums, const Finish<Real>& finish) const {
    if (finish.activation == Activation::none) return;
    for (Index c = 0; c < channels.size(); c += sums.slice) {
      kernels_.activate(finish.activation, finish.slope, sums.at(0, c),
                        sums.pitch * (sums.planar ? channels.size() : cells_));
    }
  }

  void add_side(Range channels, const Staged<Real>& values, Real side_scale) const {
    constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
    const Scaling<Real> only_side{.scales = nullptr,
                                  .bias = nullptr,
                                  .scale = 1,
                                  .side_scale = side_scale,
                                  .lowest = -kInfinity,
                                  .highest = kInfinity,
                                  .integer_sums = false};
    scale_and_add(channels, values, only_side, true);
  }

  void scale_and_add(Range channels, const Staged<Real>& sums, const Scaling<Real>& scaling,
                     bool adds_side) const {
    const Staged<Real> side = sums.moved_to(side_buffer_);
    if (adds_side) side_.load(kernels_, buffers_[kSide], channels, side);
    for (Index c = 0; c < channels.size(); c += sums.slice) {
      const Index count = std::min(sums.slice, channels.size() - c);
      kernels_.affine({
          .values = sums.at(0, c),
          .side = adds_side ? side.at(0, c) : nullptr,
          .rows = sums.planar ? count : cells_,
          .columns = sums.planar ? cells_ : count,
          .pitch = sums.pitch,
          .first_channel = channels.begin + c,
          .channel_per_row = sums.planar,
          .scaling = scaling,
      });
    }
  }

  void store(void* tensor, Range channels, const Staged<Real>& values) const {
    output_.store(kernels_, tensor, channels, values);
  }

  const Kernels<Real>& kernels_;
  const Conv& conv_;
  const Buffers& buffers_;
  Index cells_;
  Region output_, side_;
  Real* side_buffer_;
};

}  // namespace dilconv::cpu
