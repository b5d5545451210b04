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

  DILCONV_DEVICE int quotient(int number) const {
    const auto dividend = static_cast<std::uint32_t>(number);
    return static_cast<int>((high_product(dividend, multiplier_) + dividend) >> shift_);
  }
  DILCONV_DEVICE int remainder(int number) const { return number - quotient(number) * value_; }

  // Peels the lowest digit off a mixed-radix number: returns the remainder, leaves the quotient.
  DILCONV_DEVICE int peel(int& number) const {
    const int digit = remainder(number);
    number = quotient(number);
    return digit;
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

// Divisor's interface for any non-negative Index. Most divisors are 1, and a division is slow.
class WideDivisor {
 public:
  WideDivisor() = default;
  DILCONV_HOST_DEVICE explicit WideDivisor(Index value) : value_(value) {}

  DILCONV_HOST_DEVICE Index value() const { return value_; }
  DILCONV_DEVICE Index quotient(Index number) const {
    return value_ == 1 ? number : number / value_;
  }
  DILCONV_DEVICE Index remainder(Index number) const { return peel(number); }
  DILCONV_DEVICE Index peel(Index& number) const {
    return value_ == 1 ? 0 : cuda::peel(number, value_);
  }

 private:
  Index value_ = 1;
};

template <class I>
using Radix = std::conditional_t<std::is_same_v<I, int>, Divisor, WideDivisor>;

}  // namespace dilconv::cuda
