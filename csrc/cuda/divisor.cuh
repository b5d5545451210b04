// Division by a multiplication and a shift, for dividends in [0, 2^31).
#pragma once

#include "cuda/device.cuh"

namespace dilconv::cuda {

class Divisor {
 public:
  Divisor() = default;
  DILCONV_HOST_DEVICE explicit Divisor(Index value) : value_(static_cast<int>(value)) {
    while ((Index{1} << shift_) < value) ++shift_;
    multiplier_ = static_cast<std::uint32_t>((((Index{1} << shift_) - value) << 32) / value + 1);
  }

  DILCONV_HOST_DEVICE int value() const { return value_; }

  // Peels the lowest digit off a mixed-radix number: returns the remainder, leaves the quotient.
  DILCONV_DEVICE int peel(int& number) const {
    const auto dividend = static_cast<std::uint32_t>(number);
    number = static_cast<int>((high_product(dividend, multiplier_) + dividend) >> shift_);
    return static_cast<int>(dividend) - number * value_;
  }

 private:
  int value_ = 1;
  int shift_ = 0;
  std::uint32_t multiplier_ = 1;
};

// The same in 64 bits, by true division.
DILCONV_DEVICE Index peel(Index& number, Index radix) {
  const Index dividend = number;
  number /= radix;
  return dividend - number * radix;
}

}  // namespace dilconv::cuda
