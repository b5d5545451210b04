// The only file with PTX, intrinsics or launch syntax. The tests swap in an emulator of it.
//
// A kernel is a trivially copyable struct that holds its arguments:
//
//   struct Fill {
//     static constexpr int kThreads = 256;  // whole warps
//     static constexpr int kBlocksPerMultiprocessor = 2;  // optional: caps its registers
//     float* values;
//     DILCONV_DEVICE void operator()(Index block) const { ... }
//   };
//   launch(Fill{values}, blocks, shared_bytes, stream);
//
// Every thread of a block must reach each sync_block(), and every lane each warp operation.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda/elements.h"

#define DILCONV_DEVICE __device__ __forceinline__
#define DILCONV_DEVICE_CALL __device__ __noinline__
#define DILCONV_UNROLL _Pragma("unroll")
#define DILCONV_NO_UNROLL _Pragma("unroll 1")

namespace dilconv::cuda {

DILCONV_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
DILCONV_DEVICE void sync_block() { __syncthreads(); }
DILCONV_DEVICE void sync_warp() { __syncwarp(); }

// The block's `shared_bytes`, uninitialised.
template <class T>
DILCONV_DEVICE T* shared_memory() {
  extern __shared__ __align__(128) unsigned char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
}

// The `value` held by lane `source`, modulo the warp size.
template <class T>
DILCONV_DEVICE T shuffle(T value, int source) {
  std::uint32_t words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  DILCONV_UNROLL
  for (std::uint32_t& word : words) word = __shfl_sync(~0u, word, source);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Half types become float; the others stay as they are.
template <class T>
DILCONV_DEVICE T widen(T value) {
  return value;
}
DILCONV_DEVICE float widen(BFloat16 value) { return __uint_as_float(value.bits * 0x10000u); }
DILCONV_DEVICE float widen(Float16 value) { return __half2float(__ushort_as_half(value.bits)); }

// The inverse of widen, rounding to the nearest even.
template <class T, class Wide>
DILCONV_DEVICE T narrow(Wide value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
  } else if constexpr (std::is_same_v<T, Float16>) {
    return {__half_as_ushort(__float2half_rn(value))};
  } else {
    return static_cast<T>(value);
  }
}

// A product that the compiler may not fuse with a following sum.
DILCONV_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
DILCONV_DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// 1 / value for a normal number, to one unit in the last place and exactly for a power of two.
DILCONV_DEVICE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// NaN if either is.
DILCONV_DEVICE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DILCONV_DEVICE std::uint32_t high_product(std::uint32_t a, std::uint32_t b) {
  return __umulhi(a, b);
}

static __device__ const Pack<std::uint32_t, 4> kZero = {};

// A zero of up to 16 bytes in global memory.
template <class T>
DILCONV_DEVICE const T* zero() {
  return reinterpret_cast<const T*>(&kZero);
}

// The address count * bytes past `start`. The PTX keeps the compiler from turning a choice of
// `start` back into a branch. Its two halves become one instruction, where mad.wide becomes three.
template <class T>
DILCONV_DEVICE const T* scaled(const T* start, std::uint32_t count, std::uint32_t bytes) {
  const T* address;
  asm("{ .reg .u32 low, high; mov.b64 {low, high}, %3; mad.lo.cc.u32 low, %1, %2, low;"
      "  madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
      : "=l"(address)
      : "r"(count), "r"(bytes), "l"(start));
  return address;
}

// Reads at that address, in global memory that the kernel never writes.
template <class T>
DILCONV_DEVICE T load_scaled(const T* start, std::uint32_t count, std::uint32_t bytes) {
  const T* address = scaled(start, count, bytes);
  if constexpr (std::is_class_v<T>) {
    using Wide = std::conditional_t<sizeof(T) == 8, uint2, uint4>;
    using Bits = std::conditional_t<sizeof(T) == 2, std::uint16_t, Wide>;
    static_assert(sizeof(Bits) == sizeof(T));
    const Bits bits = __ldg(reinterpret_cast<const Bits*>(address));
    T value;
    memcpy(&value, &bits, sizeof(T));
    return value;
  } else {
    return __ldg(address);
  }
}

DILCONV_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts copying kBytes (4, 8 or 16; both ends aligned to it) from global to shared memory. Unless
// `live`, it writes zeros and does not read `source`.
template <int kBytes>
DILCONV_DEVICE void copy_async(void* destination, const void* source, bool live) {
  const std::uint32_t address = shared_address(destination);
  const int read = live ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
                 "r"(read)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(source),
                 "n"(kBytes), "r"(read)
                 : "memory");
  }
}

// Closes this thread's current group of copies.
DILCONV_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest kPending groups.
template <int kPending>
DILCONV_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Warp operation: loads four 8x8 matrices of 16-bit cells from shared memory. Lane 8m + r gives the
// aligned row r of matrix m. Lane 4g + q receives, in out[m], cells (g, 2q) and (g, 2q + 1), or
// with kTransposed (2q, g) and (2q + 1, g).
template <bool kTransposed>
DILCONV_DEVICE void load_matrices(Fragment<std::uint32_t, 4>& out, const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

#define DILCONV_MMA(shape_and_types, sum)                                         \
  asm volatile("mma.sync.aligned." shape_and_types                                \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Warp operation: c (16x8) += a (16 rows) times b (8 rows) transposed, where a row is eight 32-bit
// words of T and float means TF32, truncated. Lane 4g + q holds word q of rows g and g + 8 in a[0]
// and a[1], word q + 4 of them in a[2] and a[3], words q and q + 4 of row g in b, and cells (g,
// 2q), (g, 2q + 1), (g + 8, 2q) and (g + 8, 2q + 1) in c.
template <class T>
DILCONV_DEVICE void multiply_matrices(Fragment<Accumulator<T>, 4>& c,
                                      const Fragment<std::uint32_t, 4>& a,
                                      const Fragment<std::uint32_t, 2>& b) {
  if constexpr (std::is_same_v<T, Float16>) {
    DILCONV_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    DILCONV_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (std::is_same_v<T, float>) {
    DILCONV_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  } else {
    DILCONV_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  }
}

#undef DILCONV_MMA

template <class Kernel>
constexpr int kResidentBlocks = 1;
template <class Kernel>
  requires(Kernel::kBlocksPerMultiprocessor > 0)
constexpr int kResidentBlocks<Kernel> = Kernel::kBlocksPerMultiprocessor;

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, kResidentBlocks<Kernel>)
    run_kernel(const __grid_constant__ Kernel kernel, Index first_block) {
  kernel(first_block + blockIdx.x);
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("dilconv: CUDA error: ") + cudaGetErrorString(status));
}

// Queues kernel(0) to kernel(blocks - 1) on the current device. Never waits; throws on failure.
template <class Kernel>
void launch(const Kernel& kernel, Index blocks, std::size_t shared_bytes, void* stream) {
  constexpr Index kLargestGrid = 0x7fffffff;
  for (Index first = 0; first < blocks; first += kLargestGrid) {
    const auto grid = static_cast<unsigned>(std::min(blocks - first, kLargestGrid));
    run_kernel<<<grid, Kernel::kThreads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(kernel,
                                                                                            first);
    check(cudaGetLastError());
  }
}

}  // namespace dilconv::cuda
