#include "torch/tensor.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>

#include <algorithm>

#include "core/validation/checks.h"

namespace dilconv::ops {
namespace {

struct Coded {
  const char* name;
  std::int32_t (*code)();
};

constexpr Coded kDTypes[] = {{"float32", aoti_torch_dtype_float32},
                             {"float64", aoti_torch_dtype_float64},
                             {"bfloat16", aoti_torch_dtype_bfloat16},
                             {"float16", aoti_torch_dtype_float16},
                             {"int8", aoti_torch_dtype_int8},
                             {"int16", aoti_torch_dtype_int16},
                             {"int32", aoti_torch_dtype_int32},
                             {"int64", aoti_torch_dtype_int64},
                             {"uint8", aoti_torch_dtype_uint8},
                             {"uint16", aoti_torch_dtype_uint16},
                             {"uint32", aoti_torch_dtype_uint32},
                             {"uint64", aoti_torch_dtype_uint64},
                             {"bool", aoti_torch_dtype_bool},
                             {"complex32", aoti_torch_dtype_complex32},
                             {"complex64", aoti_torch_dtype_complex64},
                             {"complex128", aoti_torch_dtype_complex128},
                             {"float8_e5m2", aoti_torch_dtype_float8_e5m2},
                             {"float8_e4m3fn", aoti_torch_dtype_float8_e4m3fn},
                             {"float8_e5m2fnuz", aoti_torch_dtype_float8_e5m2fnuz},
                             {"float8_e4m3fnuz", aoti_torch_dtype_float8_e4m3fnuz}};
constexpr Coded kDevices[] = {{"cpu", aoti_torch_device_type_cpu},
                              {"cuda", aoti_torch_device_type_cuda},
                              {"meta", aoti_torch_device_type_meta},
                              {"xpu", aoti_torch_device_type_xpu},
                              {"mps", aoti_torch_device_type_mps}};
constexpr Coded kLayouts[] = {
    {"strided", aoti_torch_layout_strided},       {"sparse_coo", aoti_torch_layout_sparse_coo},
    {"sparse_csr", aoti_torch_layout_sparse_csr}, {"sparse_csc", aoti_torch_layout_sparse_csc},
    {"sparse_bsr", aoti_torch_layout_sparse_bsr}, {"sparse_bsc", aoti_torch_layout_sparse_bsc},
    {"_mkldnn", aoti_torch_layout__mkldnn},       {"jagged", aoti_torch_layout_jagged}};

// What the C interface has no name for goes by its code, as in "#12".
std::string name_of(std::span<const Coded> table, std::int32_t code) {
  const auto found = std::ranges::find(table, code, [](const Coded& each) { return each.code(); });
  return found != table.end() ? found->name : sentence("#", Index{code});
}

std::size_t extent(std::span<const Index> shape, std::span<const Index> strides,
                   std::int32_t dtype) {
  std::size_t elements = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) return 0;
    elements += (shape[axis] - 1) * strides[axis];
  }
  return elements * aoti_torch_dtype_element_size(dtype);
}

}  // namespace

void require_success(AOTITorchError status, const char* action) {
  if (status != AOTI_TORCH_SUCCESS) throw std::runtime_error(sentence("torch failed to ", action));
}

std::string Device::name() const {
  return name_of(kDevices, type) + (index < 0 ? "" : sentence(":", Index{index}));
}

std::int32_t dtype_code(const std::string& name) {
  const auto found = std::ranges::find(kDTypes, name, &Coded::name);
  return found != std::end(kDTypes) ? found->code() : std::stoi(name.substr(1));
}

template <class T>
T Tensor::ask(AOTITorchError (*getter)(AtenTensorHandle, T*)) const {
  T answer{};
  require_success(getter(handle_, &answer), "describe a tensor");
  return answer;
}

Tensor::Tensor(const Allocation& wanted) {
  if (aoti_torch_empty_strided(std::ssize(wanted.shape), wanted.shape.data(), wanted.strides.data(),
                               wanted.dtype, wanted.device.type, wanted.device.index,
                               &handle_) == AOTI_TORCH_SUCCESS) {
    return;
  }
  // Tools that retry with a smaller batch look for these words of torch's.
  throw OutOfMemory(sentence(
      wanted.device.is_cuda() ? "CUDA out of memory." : "Out of memory: can't allocate memory.",
      " Tried to allocate ", static_cast<Index>(extent(wanted.shape, wanted.strides, wanted.dtype)),
      " bytes on ", wanted.device.name()));
}

Tensor::Tensor(const Tensor& other)
    : handle_(other.handle_ ? other.ask(aoti_torch_new_tensor_handle) : nullptr) {}

Tensor::~Tensor() {
  if (handle_) aoti_torch_delete_tensor_object(handle_);
}

Tensor Tensor::undefined() {
  Tensor tensor;
  require_success(aoti_torch_new_uninitialized_tensor(&tensor.handle_), "make a tensor");
  return tensor;
}

bool Tensor::is_defined() const { return handle_ && ask(aoti_torch_is_defined); }

bool Tensor::is_strided() const {
  return ask(aoti_torch_get_layout) == aoti_torch_layout_strided();
}

std::span<const Index> Tensor::shape() const {
  return {ask(aoti_torch_get_sizes), static_cast<std::size_t>(ask(aoti_torch_get_dim))};
}

std::span<const Index> Tensor::strides() const {
  return {ask(aoti_torch_get_strides), static_cast<std::size_t>(ask(aoti_torch_get_dim))};
}

std::int32_t Tensor::dtype() const { return ask(aoti_torch_get_dtype); }

Device Tensor::device() const {
  return {ask(aoti_torch_get_device_type), ask(aoti_torch_get_device_index)};
}

TensorInfo Tensor::info() const {
  const auto sizes = [](std::span<const Index> known) { return Sizes(known.begin(), known.end()); };
  return {sizes(shape()), is_strided() ? sizes(strides()) : Sizes{}, name_of(kDTypes, dtype()),
          device().name(), name_of(kLayouts, ask(aoti_torch_get_layout))};
}

bool Tensor::matches(const Allocation& allocation) const {
  if (dtype() != allocation.dtype || device().type != allocation.device.type ||
      !std::ranges::equal(shape(), allocation.shape)) {
    return false;
  }
  const std::span<const Index> own = strides();
  for (std::size_t axis = 0; axis < own.size(); ++axis) {
    if (allocation.shape[axis] > 1 && own[axis] != allocation.strides[axis]) return false;
  }
  return true;
}

bool Tensor::starts_its_storage() const { return ask(aoti_torch_get_storage_offset) == 0; }

bool Tensor::may_overlap(const Tensor& other) const {
  const auto first = reinterpret_cast<std::uintptr_t>(data());
  const auto second = reinterpret_cast<std::uintptr_t>(other.data());
  return first < second + other.extent_bytes() && second < first + extent_bytes();
}

void Tensor::require_inside_storage(const std::string& name) const {
  dilconv::require_inside_storage(name, shape(), strides(), ask(aoti_torch_get_storage_offset),
                                  static_cast<Index>(aoti_torch_dtype_element_size(dtype())),
                                  ask(aoti_torch_get_storage_size));
}

const void* Tensor::data() const { return ask(torch_get_const_data_ptr); }

void* Tensor::mutable_data() const { return ask(torch_get_mutable_data_ptr); }

std::size_t Tensor::extent_bytes() const { return extent(shape(), strides(), dtype()); }

void Tensor::copy_from(const Tensor& source) const {
  require_success(aoti_torch_copy_(handle_, source.handle_, false), "copy a tensor");
}

Tensor Tensor::copied(const Allocation& allocation) const {
  Tensor copy(allocation);
  copy.copy_from(*this);
  return copy;
}

void Tensor::fill(double value) const {
  require_success(aoti_torch_aten_fill__Scalar(handle_, value), "fill a tensor");
}

}  // namespace dilconv::ops
