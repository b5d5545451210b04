#include "engine/view.h"

#include "core/validation/conv_pass.h"

namespace dilconv::engine {

bool View::is(const View& other) const {
  if (place != other.place || shape != other.shape) return false;
  for (int a = 0; a < rank(); ++a) {
    if (shape[a] > 1 && strides[a] != other.strides[a]) return false;
  }
  return true;
}

DimOrder View::order() const {
  Shape lengths = strides;
  for (Index& stride : lengths) stride = std::abs(stride);
  return dim_order(shape, lengths);
}

int View::innermost() const {
  int found = rank() - 1;
  for (int a = 0; a < rank(); ++a) {
    if (shape[a] > 1 && (shape[found] == 1 || std::abs(strides[a]) < std::abs(strides[found])))
      found = a;
  }
  return found;
}

bool View::is_plain() const {
  for (int a = 0; a < rank(); ++a) {
    if (shape[a] > 1 && strides[a] <= 0) return false;
  }
  return true;
}

Strides View::conv_strides() const { return to_strides(info().strides, rank() - 2); }

TensorInfo View::info() const {
  Sizes steps;
  for (int a = 0; a < rank(); ++a)
    steps.push_back(shape[a] > 1 ? strides[a] : std::abs(strides[a]));
  return {{shape.begin(), shape.end()}, steps, kDTypeNames[static_cast<int>(dtype)], "cpu"};
}

View View::permuted(const DimOrder& axes) const {
  View result = *this;
  for (int a = 0; a < rank(); ++a)
    result.shape[a] = shape[axes[a]], result.strides[a] = strides[axes[a]];
  return result;
}

View View::sliced(int axis, Index start, Index count, Index step) const {
  View result = *this;
  if (count > 0) result.place.bytes += start * strides[axis] * element_size(dtype);
  result.shape[axis] = count;
  if (count > 1) result.strides[axis] *= step;
  return result;
}

View View::expanded(const Shape& wanted) const {
  View result{dtype, wanted, Shape(wanted.size()), place};
  for (int a = 0, at = result.rank() - rank(); a < rank(); ++a, ++at) {
    if (shape[a] == wanted[at]) result.strides[at] = strides[a];
  }
  return result;
}

// Both shapes are cut, from their last axes, into runs of equal size. Each run of this one's axes
// must be evenly spaced.
std::optional<View> View::reshaped(const Shape& wanted) const {
  View result{dtype, wanted, Shape(wanted.size(), 1), place};
  if (element_count(shape) == 0) return result;
  Index stride = 1,
        left = 1;  // of the next axis; the factor of this view's run that is not yet given out
  for (int to = result.rank() - 1, from = rank() - 1; to >= 0; --to) {
    for (; left % wanted[to] != 0; left *= shape[from--]) {
      if (left == 1 && shape[from] > 1) stride = strides[from];
      if (shape[from] > 1 && strides[from] != stride * left) return {};
    }
    result.strides[to] = stride;
    stride *= wanted[to];
    left /= wanted[to];
  }
  return result;
}

DimOrder inverse(const DimOrder& axes) {
  DimOrder result(axes.size());
  for (std::size_t a = 0; a < axes.size(); ++a) result[axes[a]] = static_cast<int>(a);
  return result;
}

}  // namespace dilconv::engine
