// The axes of some tensors of one shape, with those merged that all of them lay out alike.
#pragma once

#include "cpu/steps/steps.h"

namespace dilconv::cpu {

struct Dimension {
  Index size;
  Shape strides;  // of each tensor
};
using Dimensions = std::vector<Dimension>;

// Innermost first, by the strides of the tensor `leader`. There are at least two.
inline Dimensions merged_dimensions(const Shape& shape, const std::vector<Shape>& strides,
                                    std::size_t leader) {
  Dimensions all, merged;
  for (std::size_t a = 0; a < shape.size(); ++a) {
    if (shape[a] == 1) continue;
    all.push_back({shape[a], {}});
    for (const Shape& each : strides) all.back().strides.push_back(each[a]);
  }
  std::ranges::stable_sort(all, {}, [&](auto& each) { return std::abs(each.strides[leader]); });
  for (const Dimension& outer : all) {
    const auto continues = [&](Index inner, Index next) {
      return inner * merged.back().size == next;
    };
    if (!merged.empty() && std::ranges::equal(merged.back().strides, outer.strides, continues)) {
      merged.back().size *= outer.size;
    } else {
      merged.push_back(outer);
    }
  }
  while (merged.size() < 2) merged.push_back({1, Shape(strides.size(), merged.empty())});
  return merged;
}

// Where a tensor's element lies, given its number along the dimensions from `first` on.
inline Index offset_of(const Dimensions& dimensions, std::size_t first, Index number,
                       std::size_t tensor) {
  Index offset = 0;
  for (std::size_t d = first; d < dimensions.size(); number /= dimensions[d++].size) {
    offset += number % dimensions[d].size * dimensions[d].strides[tensor];
  }
  return offset;
}

inline Index count_from(const Dimensions& dimensions, std::size_t first) {
  Index count = 1;
  for (std::size_t d = first; d < dimensions.size(); ++d) count *= dimensions[d].size;
  return count;
}

}  // namespace dilconv::cpu
