// Strided test tensors of any dtype, whose storage is poisoned and has no byte to spare.
#pragma once

#include <array>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "core/conv_problem.h"
#include "harness.h"

namespace dilconv::test {

using Shape = std::array<Index, 5>;  // batch, channel, depth, height, width
using Values = std::vector<double>;  // row-major

// The same sequence on every platform.
class Random {
 public:
  explicit Random(unsigned seed) : engine_(seed) {}
  Index between(Index least, Index most) { return least + engine_() % (most - least + 1); }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, choices.size() - 1)];
  }
  double normal();

 private:
  std::mt19937 engine_;
};

// `scattered` permutes the axes and leaves gaps; `broadcast` also has zero strides.
enum class Format { channels_first, channels_last, quads, scattered, broadcast };

double round_to(DType dtype, double value);
const char* name_of(DType dtype);

class Tensor {
 public:
  Tensor() = default;  // a null buffer
  Tensor(DType dtype, const Shape& shape, Format format, Random& random);

  explicit operator bool() const { return bytes_ > 0; }
  const Strides& strides() const { return strides_; }
  Memory memory() const { return {bytes_ ? storage_.get() + misalignment_ : nullptr, bytes_}; }
  std::string describe() const;

  // Fresh storage with the same strides.
  Tensor twin() const;

  void fill(const std::function<double()>& next);
  void set(std::size_t position, double value);
  Values values() const;
  void poison();
  bool gaps_are_poisoned() const;

 private:
  void allocate();
  char* element(std::size_t position) const;

  DType dtype_ = DType::float32;
  Strides strides_;
  std::vector<Index> offsets_;
  std::size_t misalignment_ = 0, bytes_ = 0;
  std::shared_ptr<char> storage_;
};

}  // namespace dilconv::test
