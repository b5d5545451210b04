// Rules and helpers that the validation of every op shares.
#pragma once

#include <span>

#include "core/validation/call.h"

namespace dilconv {

// Kernels multiply sizes by small factors in 64 bits.
constexpr Index kSizeLimit = Index{1} << 48;

using Names = std::vector<std::string>;

// Both in the order of their enums.
extern const Names kDTypeNames;
extern const Names kFloatNames;

bool contains(const Names& names, const std::string& name);
std::string joined(const Names& names, const std::string& separator);
// None for a type that no native kernel takes.
std::optional<DType> native_dtype(const std::string& name);

// Values as Python prints them.
inline std::string text(const std::string& words) { return words; }
inline std::string text(const Size& size) { return size.text(); }
inline std::string text(Index value) { return std::to_string(value); }
std::string text(const Sizes& tuple);
std::string list_text(const Sizes& list);
inline std::string quoted(const std::string& word) { return "'" + word + "'"; }
// Such as "3x5".
std::string crossed(const Sizes& sizes);

template <class... Parts>
std::string sentence(const Parts&... parts) {
  std::string whole;
  (whole.append(text(parts)), ...);
  return whole;
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw ArgumentError(sentence(parts...));
}

void require_at_least(const std::string& name, const Sizes& sizes, Index least);
void require_below_limit(const std::string& name, const Sizes& sizes);
void require_strided(const std::string& name, const TensorInfo& tensor);

// On every call, since a storage can shrink under its views: sharded training frees a parameter's
// between uses. `offset` is in elements.
void require_inside_storage(const std::string& name, std::span<const Index> shape,
                            std::span<const Index> strides, Index offset, Index element_bytes,
                            Index storage_bytes);

DimOrder memory_order(std::size_t ndim, bool channels_last);
Sizes dense_strides(const Sizes& shape, const DimOrder& order);
// Whether torch would suggest channels-last. Sliced tensors count; ambiguous ones do not.
bool is_channels_last(const TensorInfo& tensor);
// The order that reproduces a dense tensor's strides, those of size-1 axes included.
DimOrder dim_order(std::span<const Index> shape, std::span<const Index> strides);
// The same tensor, dense in this order.
TensorInfo densely(TensorInfo tensor, const DimOrder& order);

}  // namespace dilconv
