// The last step of every forward algorithm: the epilogue on a block's sums, then the store.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/conv/staging/staging.h"

namespace dilconv::cpu {

// Whether the Scaling's clamp stands for the activation.
inline bool clamps(const Conv& conv, const Buffers& buffers) {
  const Activation activation = conv.epilogue.activation;
  return !buffers[kPreactivation] &&
         (activation == Activation::relu || activation == Activation::relu6);
}

inline bool has_scaling(const Conv& conv, const Buffers& buffers) {
  return clamps(conv, buffers) || conv.epilogue.conv_scale != 1 || buffers[kBias] ||
         buffers[kSide] || buffers[kConvScale];
}

inline bool has_epilogue(const Conv& conv, const Buffers& buffers) {
  return has_scaling(conv, buffers) || buffers[kPreactivation] ||
         conv.epilogue.activation != Activation::none;
}

// Whether the output, and the side input if there is one, are what a Finish takes.
inline bool can_finish(const Conv& conv, const Buffers& buffers) {
  return conv.output.channel == 1 && !conv.output.quads &&
         (!buffers[kSide] || conv.side_lies_as_output());
}

// Its Scaling and activation suit any tensors.
template <class Real>
Finish<Real> finish_of(const Conv& conv, const Buffers& buffers, bool integer_sums = false) {
  constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
  const auto reals = [&](ConvBuffer buffer) { return static_cast<Real*>(buffers[buffer]); };
  const Epilogue& epilogue = conv.epilogue;
  const bool clamped = clamps(conv, buffers);
  return {buffers[kOutput],
          buffers[kSide],
          buffers[kPreactivation],
          {reals(kConvScale), reals(kBias), static_cast<Real>(epilogue.conv_scale),
           buffers[kSideScale] ? *reals(kSideScale) : static_cast<Real>(epilogue.side_scale),
           clamped ? 0 : -kInfinity,
           clamped && epilogue.activation == Activation::relu6 ? 6 : kInfinity, integer_sums,
           epilogue.side_after_activation},
          clamped ? Activation::none : epilogue.activation,
          buffers[kSlope] ? *reals(kSlope) : static_cast<Real>(epilogue.negative_slope)};
}

// If a product may store its tiles straight in the output: what it applies to them first. Any
// activation in finish_of() is then still to be applied there.
template <class Real>
std::optional<TileScaling<Real>> tile_scaling(const Conv& conv, const Buffers& buffers) {
  const Finish<Real> finish = finish_of<Real>(conv, buffers);
  const bool side_waits = finish.scaling.side_last && !finish.only_scales();
  if (!conv.holds_reals() || finish.preactivation) return {};
  if (finish.side && (side_waits || !conv.side_lies_as_output())) return {};
  return TileScaling<Real>{finish.scaling, clamps(conv, buffers), finish.side != nullptr,
                           reinterpret_cast<std::uintptr_t>(finish.side) -
                               reinterpret_cast<std::uintptr_t>(finish.output)};
}

// The same for `count` adjacent outputs at a time. An activation takes only whole vectors there.
template <class Real>
std::optional<TileScaling<Real>> tile_scaling(const Conv& conv, const Buffers& buffers, Index count,
                                              int lanes) {
  const bool activates = finish_of<Real>(conv, buffers).activation != Activation::none;
  return activates && count % lanes != 0 ? std::nullopt : tile_scaling<Real>(conv, buffers);
}

// If a product may apply a scaling to the tiles that it stages, for OutputWriter::write_scaled().
template <class Real>
std::optional<TileScaling<Real>> staged_scaling(const Conv& conv, const Buffers& buffers) {
  if (buffers[kSide] || !has_scaling(conv, buffers)) return {};
  return tile_scaling<Real>(conv, buffers);
}

template <class Real>
class OutputWriter {
 public:
  // `spare` has room for as many values as the sums.
  OutputWriter(const Kernels<Real>& kernels, const Conv& conv, const Buffers& buffers,
               const Block& block, Real* spare)
      : kernels_(kernels),
        conv_(conv),
        buffers_(buffers),
        cells_(block.output.cells()),
        output_(Region::output(conv, conv.output, block)),
        side_(buffers[kSide] ? Region::output(conv, conv.side, block) : Region()),
        spare_(spare) {}

  void anticipate(Lookahead& lookahead, Range channels) const {
    side_.anticipate(lookahead, buffers_[kSide], channels);
    output_.anticipate(lookahead, buffers_[kOutput], channels);
  }

  const Region& region() const { return output_; }

  // In place of write(), for channels-last outputs that were stored through a tile_scaling().
  void activate_in_place(Range channels) const {
    const Finish<Real> finish = finish_of<Real>(conv_, buffers_);
    if (finish.activation != Activation::none) output_.activate(kernels_, finish, channels);
    add_moments(channels);
  }

  // For a driver that has stored all of these outputs by itself. The others call it for theirs.
  void add_moments([[maybe_unused]] Range channels) const {
    if constexpr (std::is_same_v<Real, float>) {
      auto* const moments = static_cast<Moments*>(buffers_[kMoments]);
      if (moments) output_.add_moments(kernels_, *moments, buffers_[kOutput], channels);
    }
  }

  // In place of write(), for sums that were staged through a staged_scaling().
  void write_scaled(Range channels, const Staged<Real>& sums) const {
    activate(channels, sums, finish_of<Real>(conv_, buffers_));
    store(buffers_[kOutput], channels, sums);
    add_moments(channels);
  }

  // Uses up `sums`.
  void write(Range channels, const Staged<Real>& sums, bool integer_sums = false) const {
    const Finish<Real> finish = finish_of<Real>(conv_, buffers_, integer_sums);
    if (!sums.planar && has_epilogue(conv_, buffers_) && can_finish(conv_, buffers_)) {
      output_.finish(kernels_, finish, channels, sums);
      return add_moments(channels);
    }
    const bool side_waits = buffers_[kSide] && finish.scaling.side_last && !finish.only_scales();
    if (integer_sums || has_scaling(conv_, buffers_)) {
      scale_and_add(channels, sums, finish.scaling, buffers_[kSide] && !side_waits);
    }
    if (buffers_[kPreactivation]) store(buffers_[kPreactivation], channels, sums);
    activate(channels, sums, finish);
    if (side_waits) {
      constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
      scale_and_add(channels, sums,
                    {nullptr, nullptr, 1, finish.scaling.side_scale, -kInfinity, kInfinity, false},
                    true);
    }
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

  void scale_and_add(Range channels, const Staged<Real>& sums, const Scaling<Real>& scaling,
                     bool adds_side) const {
    const Staged<Real> side = sums.moved_to(spare_);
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
  Real* spare_;
};

}  // namespace dilconv::cpu
