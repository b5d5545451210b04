// Draws the types and layouts of a case's tensors.
#pragma once

#include <cmath>

#include "tensor.h"

namespace dilconv::test {

inline DType draw_float_type(Random& random) {
  return random.pick({DType::float32, DType::float32, DType::float32, DType::bfloat16,
                      DType::bfloat16, DType::float16, DType::float64});
}

inline DType scalar_type(DType dtype) { return dtype == DType::float64 ? dtype : DType::float32; }

// Mostly the format that the case's other tensors have.
inline Format draw_format(Format usual, bool written, Random& random) {
  if (!random.one_in(4)) return usual;
  return random.pick({Format::channels_first, Format::channels_last, Format::scattered,
                      written ? Format::scattered : Format::broadcast});
}

inline Tensor make_vector(DType dtype, Index size, Random& random) {
  return Tensor(scalar_type(dtype), {1, size, 1, 1, 1}, Format::channels_first, random);
}

inline double norm_of(const Values& values) {
  double sum = 0;
  for (double value : values) sum += std::isnan(value) ? 0 : value * value;
  return std::sqrt(sum);
}

}  // namespace dilconv::test
