// A signal that fades out is full of subnormals, and arithmetic on them is many times slower.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace dilconv::cpu {

// Sets whether this thread takes subnormals as zero, for as long as it lives.
class SubnormalMode {
#if defined(__x86_64__)
  static constexpr unsigned kBits = 0x8040;
  static unsigned control() { return _mm_getcsr(); }
  static void set_control(unsigned bits) { _mm_setcsr(bits); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kBits = 1 << 24;
  static std::uint64_t control() {
    std::uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_control(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
  static constexpr unsigned kBits = 0;
  static unsigned control() { return 0; }
  static void set_control(unsigned) {}
#endif
  const decltype(kBits) before_ = control();

 public:
  explicit SubnormalMode(bool as_zero) {
    set_control(as_zero ? before_ | kBits : before_ & ~kBits);
  }
  static bool takes_as_zero() { return (control() & kBits) != 0; }
  ~SubnormalMode() { set_control(before_); }
};

}  // namespace dilconv::cpu
