// Stockham's form of the transform, which goes back and forth between two buffers and needs no
// reordering. It works in double, whatever the frames hold.
#include "cpu/steps/fourier.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace dilconv::cpu {
namespace {

// Fours, and then primes in rising order.
std::vector<Index> radices_of(Index points) {
  std::vector<Index> radices;
  for (; points % 4 == 0; points /= 4) radices.push_back(4);
  for (Index prime = 2; points > 1; ++prime) {
    for (; points % prime == 0; points /= prime) radices.push_back(prime);
  }
  return radices;
}

}  // namespace

// std::complex multiplies through a library call, for the sake of infinities.
struct Fourier::Complex {
  double re, im;

  Complex operator+(Complex z) const { return {re + z.re, im + z.im}; }
  Complex operator-(Complex z) const { return {re - z.re, im - z.im}; }
  Complex operator*(Complex z) const { return {re * z.re - im * z.im, re * z.im + im * z.re}; }
  Complex conjugate() const { return {re, -im}; }
  Complex over_i() const { return {im, -re}; }
};

bool Fourier::takes(Index size) {
  return size >= 1 && size <= kLargest && (size == 1 || radices_of(size).back() <= kLargestFactor);
}

Fourier::Fourier(Index size)
    : size_(size), points_(size % 2 ? size : size / 2), radices_(radices_of(points_)) {
  for (Index power = 0; power < size; ++power) {
    const double angle = -2 * std::numbers::pi * power / size;
    roots_.insert(roots_.end(), {std::cos(angle), std::sin(angle)});
  }
}

inline Fourier::Complex Fourier::root(Index power) const {
  return {roots_[2 * power], roots_[2 * power + 1]};
}

// Each pass cuts `stride` interleaved transforms into `radix` times as many of `length` points.
Fourier::Complex* Fourier::transform(Complex* from) const {
  Complex* to = from + points_;
  Index stride = 1, length = points_;
  for (const Index radix : radices_) {
    const Index unit = size_ / length, turn = size_ / radix, apart = points_ / radix;
    length /= radix;
    for (Index p = 0; p < length; ++p) {
      const Complex* const x = from + stride * p;
      Complex* const y = to + stride * radix * p;
      if (radix == 4) {
        const Complex w1 = root(p * unit), w2 = root(2 * p * unit), w3 = root(3 * p * unit);
        for (Index q = 0; q < stride; ++q) {
          const Complex a = x[q], b = x[q + apart], c = x[q + 2 * apart], d = x[q + 3 * apart];
          y[q] = (a + c) + (b + d);
          y[q + stride] = ((a - c) + (b - d).over_i()) * w1;
          y[q + 2 * stride] = ((a + c) - (b + d)) * w2;
          y[q + 3 * stride] = ((a - c) - (b - d).over_i()) * w3;
        }
        continue;
      }
      for (Index k = 0; k < radix; ++k) {
        for (Index q = 0; q < stride; ++q) {
          Complex sum = x[q];
          for (Index j = 1, power = 0; j < radix; ++j) {
            power += k * turn;
            if (power >= size_) power -= size_;
            sum = sum + x[q + j * apart] * root(power);
          }
          y[q + k * stride] = sum * root(k * p * unit);
        }
      }
    }
    stride *= radix;
    std::swap(from, to);
  }
  return from;
}

template <class Real>
void Fourier::forward(const Real* samples, Real* spectrum, double* scratch) const {
  auto* z = reinterpret_cast<Complex*>(scratch);
  const bool paired = points_ < size_;
  for (Index i = 0; i < points_; ++i) {
    z[i] = paired ? Complex{samples[2 * i], samples[2 * i + 1]} : Complex{samples[i], 0};
  }
  z = transform(z);
  for (Index k = 0; k < bins(); ++k) {
    Complex bin = z[k == points_ ? 0 : k];
    if (paired) {  // parts the spectra of the even and of the odd samples, and joins them rightly
      const Complex mirror = z[k == 0 ? 0 : points_ - k].conjugate();
      bin = (bin + mirror) + (bin - mirror).over_i() * root(k);
      bin = {bin.re / 2, bin.im / 2};
    }
    spectrum[k] = static_cast<Real>(bin.re);
    spectrum[bins() + k] = k == 0 || 2 * k == size_ ? 0 : static_cast<Real>(bin.im);
  }
}

// The inverse transform is the conjugate of the conjugate's transform.
template <class Real>
void Fourier::inverse(const Real* spectrum, Real* samples, double* scratch) const {
  auto* z = reinterpret_cast<Complex*>(scratch);
  const bool paired = points_ < size_;
  const auto bin = [&](Index k) {
    return Complex{spectrum[k], k == 0 || 2 * k == size_ ? 0 : spectrum[bins() + k]};
  };
  for (Index k = 0; k < points_; ++k) {
    if (paired) {
      const Complex own = bin(k).conjugate(), mirror = bin(points_ - k);
      z[k] = (own + mirror) + (own - mirror).over_i() * root(k);
    } else {
      z[k] = k < bins() ? bin(k).conjugate() : bin(size_ - k);
    }
  }
  z = transform(z);
  for (Index i = 0; i < points_; ++i) {
    samples[paired ? 2 * i : i] = static_cast<Real>(z[i].re);
    if (paired) samples[2 * i + 1] = static_cast<Real>(-z[i].im);
  }
}

template void Fourier::forward(const float*, float*, double*) const;
template void Fourier::forward(const double*, double*, double*) const;
template void Fourier::inverse(const float*, float*, double*) const;
template void Fourier::inverse(const double*, double*, double*) const;

}  // namespace dilconv::cpu
