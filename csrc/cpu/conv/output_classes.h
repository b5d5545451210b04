// A block's outputs, sorted into classes that have the same live taps. A class is one product: its
// rows are the outputs and its reduction the taps, so no tap in the padding is ever multiplied.
// In an upsampling, the outputs of a class also share their residue.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "cpu/conv/blocking.h"
#include "cpu/conv/conv_kernels.h"

namespace dilconv::cpu {

// Where the cells of a Box are, in elements from the start of a buffer or tensor.
struct CellOffsets {
  Index origin = 0, sample = 0;
  Index slot[kAxes] = {};
  Index tap[kAxes] = {};  // for inputs

  // Staged `pitch` apart.
  static CellOffsets staged(const Box& box, Index pitch) { return staged(box, box, pitch); }
  // Likewise, but the buffer holds only `part`, the input of a without_padding() block.
  static CellOffsets staged(const Box& box, const Box& part, Index pitch);
  // In a tensor. The problem must not be dilated.
  static CellOffsets in_tensor(const Box& box, const Strides& strides);
};

// `block` less the input cells in the padding, wherever that leaves a Box. Its rows then touch, so
// that they are staged in longer runs.
Block without_padding(const Conv& conv, Block block);

// What the inputs of such blocks add up to.
Traffic unpadded_traffic(const Conv& conv, const Blocking& blocking);

class OutputClasses {
 public:
  struct Class {
    std::array<Range, kAxes> taps;  // of the window
    Index kernel_origin;            // the number in the kernel that the window's first tap has
    Range rows;

    Index tap_count() const { return taps[0].size() * taps[1].size() * taps[2].size(); }
  };

  // `block` is one of `windows`, which is conv.windows(). `outputs` is for the upsampled() block.
  OutputClasses(const Conv& conv, const Conv& windows, const Block& block,
                const CellOffsets& inputs, const CellOffsets& outputs);

  // Calls visit(input offset from a row's, number in the kernel) for each live tap.
  template <class Visit>
  void for_each_tap(const Class& outputs, const Visit& visit) const {
    for (Index z = outputs.taps[0].begin; z < outputs.taps[0].end; ++z) {
      for (Index y = outputs.taps[1].begin; y < outputs.taps[1].end; ++y) {
        const Index input = z * input_steps_[0] + y * input_steps_[1];
        const Index tap = outputs.kernel_origin + z * kernel_steps_[0] + y * kernel_steps_[1];
        for (Index x = outputs.taps[2].begin; x < outputs.taps[2].end; ++x) {
          visit(input + x * input_steps_[2], tap + x * kernel_steps_[2]);
        }
      }
    }
  }

  std::vector<Class> classes;
  std::unique_ptr<RowPair[]> rows;  // the offsets of each output's window, and of the output
  double live_taps = 0;             // over all outputs

 private:
  Index input_steps_[kAxes], kernel_steps_[kAxes];  // per tap of the window
};

// About how many classes a block has.
double class_count(const Conv& conv, const Blocking& blocking);

}  // namespace dilconv::cpu
