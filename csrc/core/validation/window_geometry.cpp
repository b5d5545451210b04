#include "core/validation/window_geometry.h"

#include <algorithm>

#include "core/validation/checks.h"

namespace dilconv {
namespace {

// Kernels multiply two strides, or count a pool's taps in 32 bits.
constexpr Index kFactorLimit = Index{1} << 31;

void require_below(const std::string& what, const Size& size, Index limit = kSizeLimit) {
  if (!size.reaches(limit)) return;
  refuse(what, " would overflow: ", std::max(size, 0 - size), " is not below the limit of ", limit);
}

const Sizes& entries(const Arguments& arguments, const std::string& name, std::size_t length) {
  const auto& list = arguments.get<Sizes>(name);
  if (list.size() != length) {
    refuse(name, " needs ", static_cast<Index>(length), " entries, got ", std::ssize(list), ": ",
           list_text(list));
  }
  return list;
}

const Sizes& entries(const Arguments& arguments, const std::string& name, std::size_t length,
                     Index least, Index limit) {
  const Sizes& list = entries(arguments, name, length);
  for (const Size& size : list) {
    if (size < least) {
      refuse(name, " must be at least ", least, ", got ", size, " in ", list_text(list));
    }
    require_below(name, size, limit);
  }
  return list;
}

void require_room(const std::string& cause, const Sizes& shape, const Window& window) {
  Size count = 1;
  for (const Size& size : result_shape(shape, window)) {
    if (!size.symbol()) count = count * std::max<Size>(size, 1);
  }
  require_below(sentence("the output size that ", cause, " give"), count);
}

}  // namespace

Sizes result_shape(const Sizes& shape, const Window& window) {
  Sizes result(shape.begin(), shape.end() - window.size());
  for (const WindowSizes& axis : window) result.push_back(axis.output);
  return result;
}

Window window_of(const Sizes& shape, const Arguments& arguments) {
  const std::size_t rank = arguments.get<Sizes>("window_dimensions").size();
  if (rank > shape.size()) {
    refuse("window_dimensions has ", static_cast<Index>(rank), " entries, but the operand has ",
           std::ssize(shape), " axes");
  }
  const Sizes& taps = entries(arguments, "window_dimensions", rank, 1, kSizeLimit);
  const Sizes& strides = entries(arguments, "window_strides", rank, 1, kFactorLimit);
  const Sizes& bases = entries(arguments, "base_dilations", rank, 1, kFactorLimit);
  const Sizes& dilations = entries(arguments, "window_dilations", rank, 1, kSizeLimit);
  const Sizes& padding = entries(arguments, "padding", 2 * rank);
  for (const Size& amount : padding) require_below("padding", amount);
  const bool* same = arguments.optional<bool>("same");

  Window window;
  for (std::size_t a = 0; a < rank; ++a) {
    const Size& size = shape[shape.size() - rank + a];
    WindowSizes axis{size, 0, taps[a], strides[a], dilations[a], bases[a], padding[2 * a]};
    const Size extent = size > 0 ? (size - 1) * axis.base + 1 : 0;
    require_below("the span of window_dimensions and window_dilations", axis.span());
    require_below("the size that base_dilations give", extent);
    Size room = padding[2 * a] + extent + padding[2 * a + 1] - axis.span();
    if (same && *same && size > 0) {
      const Size last_start = (extent - 1) / axis.stride * axis.stride;
      const Size total = std::max<Size>(0, last_start + axis.span() - extent);
      axis.pad = axis.pad + total / 2;
      room = room + total;
    }
    axis.output = room < 0 ? 0 : room / axis.stride + 1;
    window.push_back(axis);
  }
  require_room("padding and base_dilations", shape, window);
  return window;
}

Window pool_of(const Sizes& shape, const Arguments& arguments) {
  const Sizes& kernel = arguments.get<Sizes>("kernel_size");
  const std::size_t rank = kernel.size();
  if (rank < 1 || rank > 3 || rank > shape.size()) {
    refuse("kernel_size needs 1 to 3 entries, and the input as many axes: got ", list_text(kernel),
           " and shape ", shape);
  }
  entries(arguments, "kernel_size", rank, 1, kFactorLimit);
  const Sizes& strides = entries(arguments, "stride", rank, 1, kFactorLimit);
  const Sizes& padding = entries(arguments, "padding", rank, 0, kFactorLimit);
  const Sizes& dilations = entries(arguments, "dilation", rank, 1, kFactorLimit);

  Window window;
  for (std::size_t a = 0; a < rank; ++a) {
    const Size& size = shape[shape.size() - rank + a];
    WindowSizes axis{size, 0, kernel[a], strides[a], dilations[a], 1, padding[a]};
    require_below("the span of kernel_size and dilation", axis.span());
    Size margin = 2 * axis.pad - axis.span();
    // A last, partial window counts if it starts before the input's end.
    if (arguments.get<bool>("ceil_mode")) {
      margin = std::max(margin, std::min(margin + axis.stride, axis.pad) - 1);
    }
    axis.output = (size + margin) / axis.stride + 1;
    if (size == 0) refuse("a pooled axis cannot be empty, got input shape ", shape);
    if (axis.output < 1) {
      refuse("output size is too small: kernel_size ", list_text(kernel), " with dilation ",
             list_text(dilations), " spans ", axis.span(), " cells of an axis padded to ",
             size + 2 * axis.pad);
    }
    window.push_back(axis);
  }
  require_room("padding and stride", shape, window);
  return window;
}

}  // namespace dilconv
