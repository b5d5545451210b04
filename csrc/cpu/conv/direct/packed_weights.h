// The direct forward pass's weights, in parts of one group, one panel of outputs and one chunk of
// inputs. A part is Panels of [tap][word of inputs][output].
#pragma once

#include <cstring>

#include "cpu/conv/driver.h"
#include "cpu/conv/product/panels.h"
#include "cpu/conv/staging/staging.h"

namespace dilconv::cpu {

// Packing all weights ahead sends them through memory three times. With few outputs it is cheaper
// for each task to pack a part just before it uses it.
enum class Packing { ahead, in_task };

template <class Real>
class PackedWeights {
 public:
  static constexpr Index kPanelBytes = 256, kPanelWidth = kPanelBytes / sizeof(Real);

  // Reserves the driver's `packed`, if they are packed ahead.
  PackedWeights(Driver<Real>& driver, const Settings& settings, const Multiplier<Real>& multiplier,
                Index most_inputs, Packing packing)
      : ahead(packing == Packing::ahead),
        panels(channel_sets(driver.conv.out_channels, kPanelWidth, driver.kernels.lanes)),
        ins(driver.conv.in_channels, most_inputs, kPackedInputs),
        words(ceil_div(ins[0].size(), multiplier.channels)),
        layout(driver.kernels, panels.width, driver.conv.taps() * words),
        conv_(driver.conv),
        kernels_(driver.kernels),
        multiplier_(multiplier),
        as_words_(as_words(conv_, &Conv::weight, multiplier.channels)) {
    Workspace& workspace = driver.workspace;
    if (ahead) {
      // The offsets of find_offset() follow the parts.
      const Index offsets = multiplier.unsigned_a ? conv_.taps() * kPanelWidth : 0;
      driver.packed.reserve(
          parts() * (part_size() + offsets), settings, workspace,
          {conv_.groups, panels.width, layout.width, ins.width, multiplier.channels, offsets},
          multiplier.channels == 1);
    } else {
      part_ = workspace.per_worker<Real>(part_size());
    }
    if (multiplier.pack_rows) {
      unpacked_ = workspace.per_worker<Real>(conv_.taps() * kPackedInputs * layout.width);
    }
  }

  // One worker's view of a run.
  struct Access {
    const void* weight;
    Real* parts;  // all of them, or room for one
    Real* unpacked;
  };
  Access access(const Driver<Real>& driver, const Buffers& buffers, const Launch& launch,
                int worker) const {
    const Workspace& workspace = driver.workspace;
    return {
        buffers[kWeight],
        ahead ? driver.packed.at(buffers, workspace, launch) : workspace.at(part_, launch, worker),
        workspace.at(unpacked_, launch, worker)};
  }

  Index tap_pitch() const { return words * layout.width; }
  Index part_size() const { return layout.count * layout.apart; }
  Index parts() const { return conv_.groups * panels.count * ins.count; }
  double bytes() const { return static_cast<double>(parts()) * part_size() * sizeof(Real); }
  Index part_of(Index group, Index panel, Index chunk) const {
    return (group * panels.count + panel) * ins.count + chunk;
  }

  void pack(const Access& access, Index index) const {
    const Part part = locate(index);
    Real* const packed = place(access, index);
    for (Index p = 0; p * layout.width < part.outs.size(); ++p) {
      const Range outs = shifted(Chunks::part(p, layout.width, part.outs.size()), part.outs.begin);
      pack_panel(access, {part.group, outs, part.ins}, packed + p * layout.apart);
    }
    if (multiplier_.unsigned_a) sum_on_zeros(part, packed, offsets_of(access, index));
  }

  // Good until the worker's next call.
  const Real* get(const Access& access, Index part) const {
    if (!ahead) pack(access, part);
    return place(access, part);
  }

  // Lists what get() and a product over this box of taps will read.
  void anticipate(Lookahead& lookahead, const Access& access, Index part,
                  const std::array<Range, kAxes>& taps) const {
    if (!ahead) {
      const auto [group, outs, some] = locate(part);
      return StagedWeights<Real>::of(conv_, group, outs, some, nullptr, 0, 0)
          .anticipate(lookahead, conv_, access.weight);
    }
    for (Index z = taps[0].begin; z < taps[0].end; ++z) {
      for (Index y = taps[1].begin; y < taps[1].end; ++y) {
        const Index tap = (z * conv_.axes[1].taps + y) * conv_.axes[2].taps + taps[2].begin;
        lookahead.add(place(access, part) + tap * tap_pitch(),
                      (taps[2].end - taps[2].begin) * tap_pitch() * sizeof(Real), layout.count,
                      layout.apart * sizeof(Real));
      }
    }
  }

  // Minus what a panel's live taps will add for holding `a` unsigned. Needs Packing::ahead.
  void find_offset(const Access& access, Index first_part, const std::vector<Segment>& segments,
                   Real* row) const {
    using Words = std::array<std::uint32_t, kPanelBytes / 4>;
    Words total{}, offsets;
    for (const Segment& segment : segments) {
      const Real* from = offsets_of(access, first_part) + segment.b / tap_pitch() * kPanelWidth;
      for (Index chunk = 0; chunk < ins.count; ++chunk, from += conv_.taps() * kPanelWidth) {
        std::memcpy(&offsets, from, kPanelBytes);
        for (std::size_t i = 0; i < total.size(); ++i) total[i] -= offsets[i];
      }
    }
    std::memcpy(row, &total, kPanelBytes);
  }

  bool ahead;
  Chunks panels, ins;
  Index words;    // in a chunk
  Panels layout;  // of a part

 private:
  static constexpr Index kPackedInputs = 16;  // whole vectors and whole words on every target

  struct Part {
    Index group;
    Range outs, ins;
  };
  Part locate(Index part) const {
    return {part / ins.count / panels.count, panels[part / ins.count % panels.count],
            ins[part % ins.count]};
  }
  Real* place(const Access& access, Index part) const {
    return access.parts + (ahead ? part * part_size() : 0);
  }
  Real* offsets_of(const Access& access, Index part) const {
    return place(access, parts()) + part * conv_.taps() * kPanelWidth;
  }

  void pack_panel(const Access& access, const Part& part, Real* packed) const {
    const int channels = multiplier_.channels;
    if (channels > 1 && !as_words_) return pack_words(access, part, packed);
    const Conv& stored = as_words_ ? *as_words_ : conv_;
    const Range some{part.ins.begin / channels, part.ins.end / channels};
    StagedWeights<Real>::of(stored, part.group, part.outs, some, packed, layout.width, tap_pitch())
        .load(kernels_, stored, access.weight);
  }

  void pack_words(const Access& access, const Part& part, Real* packed) const {
    Real* const unpacked = access.unpacked;
    const Index channels = multiplier_.channels, width = layout.width;
    for (Index first = 0; first < part.ins.size(); first += kPackedInputs) {
      const Range some =
          shifted({first, std::min(part.ins.size(), first + kPackedInputs)}, part.ins.begin);
      StagedWeights<Real>::of(conv_, part.group, part.outs, some, unpacked, width,
                              kPackedInputs * width)
          .load(kernels_, conv_, access.weight);
      for (Index tap = 0; tap < conv_.taps(); ++tap) {
        for (Index i = 0, word = first / channels; i < some.size(); i += channels, ++word) {
          multiplier_.pack_rows(unpacked + (tap * kPackedInputs + i) * width, some.size() - i,
                                width, packed + tap * tap_pitch() + word * width,
                                round_up(part.outs.size(), kernels_.lanes));
        }
      }
    }
  }

  // What each tap would sum to on zeros, which are held as 128.
  void sum_on_zeros(const Part& part, const Real* packed, Real* offsets) const {
    Real zeros;
    std::memset(&zeros, 128, sizeof zeros);
    for (Index tap = 0; tap < conv_.taps(); ++tap) {
      const Segment segment{0, tap * tap_pitch(), ceil_div(part.ins.size(), multiplier_.channels)};
      multiplier_.multiply(
          layout.read_by<Real>({.a = &zeros,
                                .b = packed,
                                .c = offsets + tap * kPanelWidth,
                                .rows = 1,
                                .vectors = ceil_div(part.outs.size(), kernels_.lanes),
                                .b_step = 1,
                                .segments = &segment,
                                .segment_count = 1}));
    }
  }

  Conv conv_;
  const Kernels<Real>& kernels_;
  const Multiplier<Real>& multiplier_;
  std::optional<Conv> as_words_;
  Slot<Real> part_, unpacked_;
};

}  // namespace dilconv::cpu
