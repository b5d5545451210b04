#include "core/validation/checks.h"

#include <algorithm>
#include <numeric>

namespace dilconv {
namespace {

Names texts(const Sizes& sizes) {
  Names each;
  for (const Size& size : sizes) each.push_back(size.text());
  return each;
}

}  // namespace

const Names kDTypeNames = {"float32", "float64", "bfloat16", "float16", "int8",
                           "uint8",   "int16",   "int32",    "int64",   "bool"};
const Names kFloatNames = {"float32", "float64", "bfloat16", "float16"};

bool contains(const Names& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

std::string joined(const Names& names, const std::string& separator) {
  std::string whole;
  for (const std::string& name : names) {
    whole.append(&name == names.data() ? "" : separator).append(name);
  }
  return whole;
}

std::optional<DType> native_dtype(const std::string& name) {
  const auto found = std::ranges::find(kDTypeNames, name);
  if (found == kDTypeNames.end()) return {};
  return static_cast<DType>(found - kDTypeNames.begin());
}

std::string text(const Sizes& tuple) {
  return sentence("(", joined(texts(tuple), ", "), tuple.size() == 1 ? ",)" : ")");
}

std::string list_text(const Sizes& list) { return sentence("[", joined(texts(list), ", "), "]"); }

std::string crossed(const Sizes& sizes) { return joined(texts(sizes), "x"); }

void require_at_least(const std::string& name, const Sizes& sizes, Index least) {
  for (const Size& size : sizes) {
    if (size < least) refuse(name, " must be at least ", least, ", got ", sizes);
  }
}

void require_below_limit(const std::string& name, const Sizes& sizes) {
  for (const Size& size : sizes) {
    if (size.reaches(kSizeLimit)) {
      refuse(name, " would overflow: it must be below 2^48, got ", sizes);
    }
  }
}

void require_strided(const std::string& name, const TensorInfo& tensor) {
  if (tensor.layout != "strided") {
    refuse(name, " must be a strided tensor, got layout torch.", tensor.layout);
  }
}

void require_inside_storage(const std::string& name, std::span<const Index> shape,
                            std::span<const Index> strides, Index offset, Index element_bytes,
                            Index storage_bytes) {
  __int128 end = offset + 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) return;
    end += static_cast<__int128>(shape[axis] - 1) * strides[axis];
  }
  if (end * element_bytes <= storage_bytes) return;
  refuse(name, " has shape ", Sizes(shape.begin(), shape.end()), " but its storage was ",
         storage_bytes == 0 ? "freed" : sentence("cut to ", storage_bytes, " bytes"));
}

DimOrder memory_order(std::size_t ndim, bool channels_last) {
  DimOrder order(ndim);
  std::iota(order.begin(), order.end(), 0);
  if (channels_last) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Sizes dense_strides(const Sizes& shape, const DimOrder& order) {
  Sizes strides(shape.size());
  Size extent = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = extent;
    extent = extent * std::max<Size>(shape[*axis], 1);
  }
  return strides;
}

bool is_channels_last(const TensorInfo& tensor) {
  const Sizes &shape = tensor.shape, &strides = tensor.strides;
  if (strides[1] == 0) return false;
  const DimOrder order = memory_order(tensor.ndim(), true);
  Size extent = 0;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (shape[*axis] == 0 || strides[*axis] < extent || (*axis == 0 && extent == strides[1])) {
      return false;
    }
    extent = strides[*axis] * shape[*axis];
  }
  return true;
}

DimOrder dim_order(std::span<const Index> shape, std::span<const Index> strides) {
  DimOrder order = memory_order(shape.size(), false);
  if (std::ranges::count(strides, 0) > 0) return order;
  // An axis of size 1 has the stride of the axis just outside it.
  std::ranges::sort(order, {}, [&](int a) { return std::tuple(-strides[a], shape[a] == 1, a); });
  return order;
}

TensorInfo densely(TensorInfo tensor, const DimOrder& order) {
  tensor.strides = dense_strides(tensor.shape, order);
  return tensor;
}

}  // namespace dilconv
