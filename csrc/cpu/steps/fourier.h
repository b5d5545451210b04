// The Fourier transform of real frames, and its inverse. Neither is scaled.
#pragma once

#include <vector>

#include "core/types.h"

namespace dilconv::cpu {

// A spectrum is the real parts of its bins, and then their imaginary parts.
class Fourier {
 public:
  // A size takes time in proportion to its largest prime factor.
  static constexpr Index kLargest = 1 << 16, kLargestFactor = 1 << 12;
  static bool takes(Index size);

  explicit Fourier(Index size);

  Index size() const { return size_; }
  Index bins() const { return size_ / 2 + 1; }
  Index scratch() const { return 4 * points_; }

  // Real is float or double.
  template <class Real>
  void forward(const Real* samples, Real* spectrum, double* scratch) const;
  // As torch does, it ignores the imaginary parts that a real signal's spectrum cannot have.
  template <class Real>
  void inverse(const Real* spectrum, Real* samples, double* scratch) const;

 private:
  struct Complex;

  // Of `points_` values. Returns where the result lies, which is `values` or just past them.
  Complex* transform(Complex* values) const;
  Complex root(Index power) const;  // of exp(-2 pi i / size)

  Index size_;
  Index points_;  // half of an even size, since two real samples make one complex point
  std::vector<Index> radices_;
  std::vector<double> roots_;
};

}  // namespace dilconv::cpu
