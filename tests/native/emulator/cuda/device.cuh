// csrc/cuda/device.cuh for the host, found first on the include path. That file documents each
// primitive; primitives_test.cpp holds both to the same answers.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda/elements.h"
#include "emulator/scheduler.h"
#include "emulator/tensor_cores.h"
#include "halves.h"

#define DILCONV_DEVICE inline
#define DILCONV_DEVICE_CALL inline
#define DILCONV_UNROLL
#define DILCONV_NO_UNROLL

namespace dilconv::cuda {

using emulator::commit_copies;
using emulator::sync_block;
using emulator::thread_index;

inline void sync_warp() {
  emulator::warp_operation([](void* const*) {}, nullptr);
}

template <class T>
T* shared_memory() {
  return static_cast<T*>(emulator::shared_memory());
}

template <class T>
T shuffle(T value, int source) {
  struct Lane {
    T given, received;
    int source;
  } mine{value, value, source & (kWarp - 1)};
  emulator::warp_operation(
      [](void* const* lanes) {
        for (int i = 0; i < kWarp; ++i) {
          auto* lane = static_cast<Lane*>(lanes[i]);
          lane->received = static_cast<Lane*>(lanes[lane->source])->given;
        }
      },
      &mine);
  return mine.received;
}

template <class T>
T widen(T value) {
  return value;
}
inline float widen(BFloat16 value) { return test::to_float(value); }
inline float widen(Float16 value) { return test::to_float(value); }

template <class T, class Wide>
T narrow(Wide value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return test::to_bfloat16(value);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return test::to_float16(value);
  } else {
    return static_cast<T>(value);
  }
}

template <class T>
T rounded_product(T a, T b) {
  return a * b;
}

inline float reciprocal(float value) { return 1 / value; }

inline float larger(float a, float b) { return a < b || b != b ? b : a; }

inline std::uint32_t high_product(std::uint32_t a, std::uint32_t b) {
  return static_cast<std::uint32_t>(std::uint64_t{a} * b >> 32);
}

template <class T>
const T* zero() {
  alignas(16) static const T value[16 / sizeof(T)] = {};
  return value;
}

template <class T>
const T* scaled(const T* start, std::uint32_t count, std::uint32_t bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(start) +
                                    std::size_t{count} * bytes);
}

template <class T>
T load_scaled(const T* start, std::uint32_t count, std::uint32_t bytes) {
  return *scaled(start, count, bytes);
}

template <int kBytes>
void copy_async(void* destination, const void* source, bool live) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  // Read here, where the sanitizers check the source's bounds and alignment.
  using Bytes = Pack<char, kBytes>;
  const Bytes bytes = live ? *static_cast<const Bytes*>(source) : Bytes{};
  emulator::defer_copy(destination, &bytes, kBytes);
}

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

template <bool kTransposed>
void load_matrices(Fragment<std::uint32_t, 4>& out, const void* row) {
  emulator::load_matrices(out, row, kTransposed);
}

template <class T>
void multiply_matrices(Fragment<Accumulator<T>, 4>& c, const Fragment<std::uint32_t, 4>& a,
                       const Fragment<std::uint32_t, 2>& b) {
  emulator::multiply_matrices<T>(c, a, b);
}

template <class Kernel>
void launch(const Kernel& kernel, Index blocks, std::size_t shared_bytes, void* /*stream*/) {
  static_assert(std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) <= 4096 - sizeof(Index));
  static_assert(Kernel::kThreads % kWarp == 0 && Kernel::kThreads <= emulator::kMostThreads);
  emulator::run_grid(
      blocks, Kernel::kThreads, shared_bytes, &kernel,
      [](const void* self, Index block) { (*static_cast<const Kernel*>(self))(block); });
}

}  // namespace dilconv::cuda
