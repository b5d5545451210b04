// What the executor needs of the program around it. These defaults serve a C++ program; the Python
// package installs its own.
#pragma once

#include <atomic>

#include "torch/tensor.h"

namespace dilconv::ops {

struct Choice;

// Torch's switches that its C interface cannot read.
struct TorchFlags {
  bool tf32 = false;
  bool benchmark = false;
  bool deterministic = false;
};

class Host {
 public:
  virtual ~Host() = default;

  // Whether the namespace dilconv_host has ops: each of dilconv's on PyTorch's own kernels, and
  // own_packed_weights.
  virtual bool has_ops() const { return false; }
  // After each call of one, since the dispatcher's C interface drops exceptions.
  virtual void raise_op_failure() const {}

  virtual TorchFlags flags() const { return {}; }
  // Loads the library for a device. False if it cannot serve this one.
  virtual bool load_library(Device) const { return true; }
  // Called before each kernel while `recording` is set.
  virtual void record(const Choice&) const {}
  virtual void warn(const std::string& message) const;
  // Throws the exception being handled again, in the form that the host's callers expect.
  [[noreturn]] virtual void rethrow() const { throw; }

  std::atomic<bool> recording = false;
};

Host& host();
// It must outlive every op call.
void set_host(Host* host);

}  // namespace dilconv::ops
