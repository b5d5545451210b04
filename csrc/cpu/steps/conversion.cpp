// Copies that change the dtype, one element at a time.
#include "cpu/conv/blocking.h"
#include "cpu/simd/scalar.h"
#include "cpu/steps/dimensions.h"

namespace dilconv::cpu {

Plan plan_conversion(const Shape& shape, DType from, const Shape& from_strides, DType to,
                     const Shape& to_strides, const Settings& settings) {
  constexpr Index kTaskValues = 16384;
  const Dimensions dimensions = merged_dimensions(shape, {from_strides, to_strides}, 1);
  const Chunks parts(dimensions[0].size, kTaskValues, 1);
  const Conversion convert = conversion_for(from, to);
  return plan_tasks("convert", workers_to_move(4.0 * count_from(dimensions, 0), settings),
                    count_from(dimensions, 1) * parts.count, 0,
                    [=](const Buffers& buffers, Index task, float*) {
                      const Range part = parts[task % parts.count];
                      const auto start = [&](int tensor, DType dtype) {
                        const Index offset = offset_of(dimensions, 1, task / parts.count, tensor) +
                                             part.begin * dimensions[0].strides[tensor];
                        return static_cast<char*>(buffers[tensor]) + offset * element_size(dtype);
                      };
                      convert(start(0, from), dimensions[0].strides[0], start(1, to),
                              dimensions[0].strides[1], part.size());
                    });
}

}  // namespace dilconv::cpu
