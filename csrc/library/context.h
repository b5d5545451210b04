// What the C interface needs of a model or a stream. All of it throws on failure.
#pragma once

#include <memory>

#include "../dilconv/include/dilconv.h"
#include "engine/file.h"

namespace dilconv::library {

using engine::Port;
using Inputs = std::span<const dilconv_tensor>;
using Outputs = std::span<dilconv_tensor>;

// Aligned as a workspace is, and uninitialised.
class Memory {
 public:
  // Never null. If it has to grow, what it held is lost.
  std::byte* reserve(std::size_t bytes);

 private:
  struct Free {
    std::align_val_t alignment;
    void operator()(std::byte* data) const { operator delete(data, alignment); }
  };
  std::unique_ptr<std::byte, Free> data_;
  std::size_t capacity_ = 0;
};

// A call writes its outputs where those of the call before last were. So the last call's can be its
// inputs, and survive if it fails.
class OutputMemory {
 public:
  explicit OutputMemory(std::size_t outputs) : next_(outputs), last_(outputs) {}

  std::byte* reserve(std::size_t output, std::size_t bytes) { return next_[output].reserve(bytes); }
  void hand_over() { next_.swap(last_); }

 private:
  std::vector<Memory> next_, last_;
};

dilconv_tensor tensor_of(void* data, DType dtype, std::span<const Index> shape);

class Context {
 public:
  virtual ~Context() = default;

  // The inputs have their ports' dtypes and fixed sizes. The two may be the same array.
  virtual void run(Inputs, Outputs) = 0;
  virtual void flush(Outputs) { refuse("only a stream can be flushed"); }
  virtual void reset() {}
};

// An opened file. It must outlive its contexts.
class Opened {
 public:
  virtual ~Opened() = default;
  virtual std::unique_ptr<Context> new_context(int threads, Index longest_chunk) const = 0;

  std::vector<Port> inputs, outputs;
  std::optional<Index> latency;  // of a stream
};

// `file` lies in `memory`.
std::unique_ptr<const Opened> open_model(const engine::File& file, Memory memory);
std::unique_ptr<const Opened> open_stream(const engine::File& file);

}  // namespace dilconv::library
