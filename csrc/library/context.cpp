#include "library/context.h"

#include "cpu/runtime/arena.h"

namespace dilconv::library {

static_assert(DILCONV_FLOAT32 == static_cast<int>(DType::float32) &&
              DILCONV_FLOAT64 == static_cast<int>(DType::float64) &&
              DILCONV_INT8 == static_cast<int>(DType::int8) &&
              DILCONV_UINT8 == static_cast<int>(DType::uint8) &&
              DILCONV_INT16 == static_cast<int>(DType::int16) &&
              DILCONV_INT32 == static_cast<int>(DType::int32) &&
              DILCONV_INT64 == static_cast<int>(DType::int64) &&
              DILCONV_BOOL == static_cast<int>(DType::boolean));
static_assert(std::extent_v<decltype(dilconv_tensor::sizes)> == engine::kMostRank);

std::byte* Memory::reserve(std::size_t bytes) {
  if (data_ && bytes <= capacity_) return data_.get();
  data_.reset();
  if (bytes > SIZE_MAX / 4) throw std::bad_alloc();
  const std::size_t unit = bytes < cpu::kHugePageBytes ? kWorkspaceAlignment : cpu::kHugePageBytes;
  const std::align_val_t alignment{unit};
  capacity_ = round_up(bytes, unit);
  data_ = {static_cast<std::byte*>(operator new(capacity_, alignment)), Free{alignment}};
  cpu::prefer_huge_pages(data_.get(), capacity_);
  return data_.get();
}

dilconv_tensor tensor_of(void* data, DType dtype, std::span<const Index> shape) {
  dilconv_tensor tensor{data, static_cast<int>(dtype), static_cast<int>(shape.size()), {}};
  std::ranges::copy(shape, tensor.sizes);
  return tensor;
}

}  // namespace dilconv::library
