// Keeps convolutions that count exact, such as mask updates and morphology: with integer weights,
// integer data gives integers and a window of zeros gives 0. Large tiles do neither.
//
// Plans are kept by shape, so the values are looked at on each run. Ordinary ones give themselves
// away within the first few.
#pragma once

#include "cpu/conv/conv_kernels.h"
#include "cpu/conv/problem.h"

namespace dilconv::cpu::tiled {

class Counting {
 public:
  Counting(const Conv& conv, const Settings& settings);

  // If every weight is an integer below 2^23, the largest one's magnitude.
  std::optional<float> integer_weights(const Buffers&, const Launch&) const;
  // For a weight gradient: whether the input and the output gradient hold only such integers.
  bool integer_operands(const Buffers&, const Launch&) const;
  // Infinite if the input holds a NaN.
  float largest_input(const Buffers&, const Launch&) const;
  // The root of the weight's mean square.
  double weight_size(const Buffers&) const;

 private:
  struct Dimension {
    Index count, stride;
  };
  // A tensor's values in any order, as stretches along its innermost dimension.
  struct Values {
    Values(ConvBuffer buffer, std::vector<Dimension> dimensions);

    ConvBuffer buffer;
    Index first = 0, stretches;
    std::vector<Dimension> dimensions;  // the innermost first
  };

  // Returns how many values it staged.
  Index load_stretch(const Values&, const Buffers&, Index stretch, Index most, float* staged) const;
  // Each gives the largest magnitude, or infinity if it wants integers and meets something else.
  float scan_stretch(const Values&, const Buffers&, Index stretch, Index most, bool integers) const;
  float scan(const Values&, const Buffers&, const Launch&, bool integers) const;
  bool samples_are_integers(const Values&, const Buffers&) const;

  const Kernels<float>& kernels_;
  DType dtype_;
  int workers_;
  Values input_, weight_, output_;
};

}  // namespace dilconv::cpu::tiled
