// The last step of every forward algorithm: the epilogue on a block's sums, then the store.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/staging.h"

namespace dilconv::cpu {

template <class Real>
class OutputWriter {
 public:
  // `spare` has room for as many values as the sums. With `repairs`, only NaNs are overwritten.
  OutputWriter(const Kernels<Real>& kernels, const Conv& conv, const Buffers& buffers,
               const Block& block, Real* spare, bool repairs = false)
      : kernels_(kernels),
        epilogue_(conv.epilogue),
        buffers_(buffers),
        cells_(block.output.cells()),
        output_(Region::output(conv, conv.output, block)),
        side_(buffers[kSide] ? Region::output(conv, conv.side, block) : Region()),
        spare_(spare),
        repairs_(repairs) {}

  void anticipate(Lookahead& lookahead, Range channels) const {
    side_.anticipate(lookahead, buffers_[kSide], channels);
    output_.anticipate(lookahead, buffers_[kOutput], channels);
  }

  // Uses up `sums`.
  void write(Range channels, const Staged<Real>& sums, bool integer_sums = false) const {
    const Activation activation = epilogue_.activation;
    const bool clamps = !buffers_[kPreactivation] &&
                        (activation == Activation::relu || activation == Activation::relu6);
    if (clamps || integer_sums || epilogue_.conv_scale != 1 || buffers_[kBias] || buffers_[kSide] ||
        buffers_[kConvScale]) {
      scale_and_add(channels, sums, integer_sums, clamps ? activation : Activation::none);
    }
    if (buffers_[kPreactivation]) store(buffers_[kPreactivation], channels, sums);
    if (!clamps && activation != Activation::none) {
      for (Index c = 0; c < channels.size(); c += sums.slice) {
        kernels_.activate(activation, epilogue_.negative_slope, sums.at(0, c),
                          sums.pitch * (sums.planar ? channels.size() : cells_));
      }
    }
    store(buffers_[kOutput], channels, sums);
  }

  // Makes every non-finite sum a NaN, which all epilogues keep, for a repair to find.
  void mark_non_finite(Range channels, const Staged<Real>& sums) const {
    output_.any_of(sums, channels.size(), [](Real& sum) {
      if (!std::isfinite(sum)) sum = std::numeric_limits<Real>::quiet_NaN();
      return false;
    });
  }

  bool needs_repair(Range channels, const Staged<Real>& layout) const {
    const Staged<Real> stored = layout.moved_to(spare_);
    output_.load(kernels_, buffers_[kOutput], channels, stored);
    return output_.any_of(stored, channels.size(), [](Real value) { return std::isnan(value); });
  }

 private:
  void scale_and_add(Range channels, const Staged<Real>& sums, bool integer_sums,
                     Activation clamp) const {
    constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
    const Staged<Real> side = sums.moved_to(spare_);
    if (buffers_[kSide]) side_.load(kernels_, buffers_[kSide], channels, side);
    for (Index c = 0; c < channels.size(); c += sums.slice) {
      const auto per_channel = [&](ConvBuffer buffer) {
        const auto* values = static_cast<const Real*>(buffers_[buffer]);
        return values ? values + channels.begin + c : nullptr;
      };
      const Index count = std::min(sums.slice, channels.size() - c);
      const auto* side_scale = static_cast<const Real*>(buffers_[kSideScale]);
      kernels_.affine({
          .values = sums.at(0, c),
          .side = buffers_[kSide] ? side.at(0, c) : nullptr,
          .rows = sums.planar ? count : cells_,
          .columns = sums.planar ? cells_ : count,
          .pitch = sums.pitch,
          .channel_per_row = sums.planar,
          .integer_values = integer_sums,
          .scales = per_channel(kConvScale),
          .bias = per_channel(kBias),
          .scale = static_cast<Real>(epilogue_.conv_scale),
          .side_scale = side_scale ? *side_scale : static_cast<Real>(epilogue_.side_scale),
          .lowest = clamp == Activation::none ? -kInfinity : 0,
          .highest = clamp == Activation::relu6 ? 6 : kInfinity,
      });
    }
  }

  void store(void* tensor, Range channels, const Staged<Real>& values) const {
    if (!repairs_) return output_.store(kernels_, tensor, channels, values);
    const Staged<Real> stored = values.moved_to(spare_);
    output_.load(kernels_, tensor, channels, stored);
    output_.any_of(stored, channels.size(), [&](Real& value) {
      if (std::isnan(value)) value = values.data[&value - spare_];
      return false;
    });
    output_.store(kernels_, tensor, channels, stored);
  }

  const Kernels<Real>& kernels_;
  const Epilogue& epilogue_;
  const Buffers& buffers_;
  Index cells_;
  Region output_, side_;
  Real* spare_;
  bool repairs_;
};

}  // namespace dilconv::cpu
