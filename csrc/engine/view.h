// A tensor inside one of a Schedule's storages, and the views of it that take no copy.
#pragma once

#include <optional>

#include "engine/program.h"

namespace dilconv::engine {

struct Place {
  int storage = -1;  // none: a null pointer
  Index bytes = 0;

  bool operator==(const Place&) const = default;
};

struct View {
  DType dtype;
  Shape shape, strides;
  Place place;

  int rank() const { return static_cast<int>(shape.size()); }
  // Whether both name the same elements in the same arrangement.
  bool is(const View& other) const;
  bool is_dense(const DimOrder& order) const {
    return is({dtype, shape, dense(shape, order), place});
  }
  // From outermost to innermost in memory.
  DimOrder order() const;
  // The axis that is longer than 1 and has the shortest stride, or else the last.
  int innermost() const;
  // Whether no element stands for several, and none lies before the first.
  bool is_plain() const;
  // With axes of batch, channels and space.
  Strides conv_strides() const;
  TensorInfo info() const;

  View permuted(const DimOrder& axes) const;
  View sliced(int axis, Index start, Index count, Index step = 1) const;
  // Axes are matched from the last, as in broadcasting.
  View expanded(const Shape& wanted) const;
  std::optional<View> reshaped(const Shape& wanted) const;
};

DimOrder inverse(const DimOrder& axes);

}  // namespace dilconv::engine
