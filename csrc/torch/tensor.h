// Torch's tensors through its stable C interface, which every supported release shares.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <span>
#include <utility>

#include "core/validation/call.h"

namespace dilconv::ops {

struct OutOfMemory : std::runtime_error {
  using runtime_error::runtime_error;
};

// Raises unless a call into torch succeeded.
void require_success(AOTITorchError status, const char* action);

// The types in this file hold torch's own codes for dtypes and kinds of device.
struct Device {
  std::int32_t type = 0, index = -1;

  static Device cpu() { return {aoti_torch_device_type_cpu()}; }
  bool is_cpu() const { return type == aoti_torch_device_type_cpu(); }
  bool is_cuda() const { return type == aoti_torch_device_type_cuda(); }
  std::string name() const;
};

std::int32_t dtype_code(const std::string& name);

// A tensor that is yet to be made.
struct Allocation {
  std::vector<Index> shape, strides;
  std::int32_t dtype;
  Device device;
};

// One reference to a tensor. Copies share its elements.
class Tensor {
 public:
  Tensor() = default;
  // Takes over the handle.
  explicit Tensor(AtenTensorHandle handle) : handle_(handle) {}
  // Uninitialised.
  explicit Tensor(const Allocation& allocation);
  Tensor(const Tensor& other);
  Tensor(Tensor&& other) noexcept : handle_(other.release()) {}
  Tensor& operator=(Tensor other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Tensor();

  // Python's None, where a schema says Tensor.
  static Tensor undefined();

  AtenTensorHandle release() { return std::exchange(handle_, nullptr); }

  bool is_defined() const;
  bool is_strided() const;
  std::span<const Index> shape() const;
  std::span<const Index> strides() const;
  std::int32_t dtype() const;
  Device device() const;
  TensorInfo info() const;
  // Whether `allocation` would lay out the same elements in the same way.
  bool matches(const Allocation& allocation) const;
  bool starts_its_storage() const;
  // Whether the two may share memory. Both are on one device.
  bool may_overlap(const Tensor& other) const;
  void require_inside_storage(const std::string& name) const;

  const void* data() const;
  void* mutable_data() const;
  // From the first element to the end of the last.
  std::size_t extent_bytes() const;

  // Broadcasts, and converts dtype and device.
  void copy_from(const Tensor& source) const;
  Tensor copied(const Allocation& allocation) const;
  void fill(double value) const;

 private:
  template <class T>
  T ask(AOTITorchError (*getter)(AtenTensorHandle, T*)) const;

  AtenTensorHandle handle_ = nullptr;
};

}  // namespace dilconv::ops
