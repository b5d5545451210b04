#include "emulator/tensor_cores.h"

#include <cstring>

#include "emulator/scheduler.h"
#include "halves.h"

namespace dilconv::emulator {
namespace {

using cuda::Accumulator;
using cuda::kWarp;

struct LoadOperands {
  std::uint32_t* out;
  const std::uint16_t* row;
};

template <bool kTransposed>
void load(void* const* lanes) {
  const auto operands = [&](int lane) { return static_cast<LoadOperands*>(lanes[lane]); };
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto cell = [&](int row, int column) -> std::uint32_t {
        return kTransposed ? operands(8 * matrix + column)->row[row]
                           : operands(8 * matrix + row)->row[column];
      };
      const int row = lane / 4, column = lane % 4 * 2;
      operands(lane)->out[matrix] = cell(row, column) | cell(row, column + 1) << 16;
    }
  }
}

template <class T>
struct MultiplyOperands {
  Accumulator<T>* c;
  const std::uint32_t *a, *b;
};

template <class T>
void unpack(std::uint32_t word, Accumulator<T>* values) {
  if constexpr (std::is_same_v<T, float>) word &= 0xffffe000;  // tensor cores ignore the rest
  T elements[4 / sizeof(T)];
  std::memcpy(elements, &word, 4);
  for (T element : elements) {
    if constexpr (std::is_class_v<T>) {
      *values++ = test::to_float(element);
    } else {
      *values++ = element;
    }
  }
}

template <class T>
void multiply(void* const* lanes) {
  constexpr int kPerWord = 4 / sizeof(T), kDepth = 8 * kPerWord;
  Accumulator<T> a[16][kDepth], b[8][kDepth];
  for (int lane = 0; lane < kWarp; ++lane) {
    const auto& operands = *static_cast<MultiplyOperands<T>*>(lanes[lane]);
    const int group = lane / 4, column = lane % 4 * kPerWord;
    for (int i = 0; i < 4; ++i) {
      unpack<T>(operands.a[i], &a[group + i % 2 * 8][column + i / 2 * kDepth / 2]);
    }
    for (int i = 0; i < 2; ++i) unpack<T>(operands.b[i], &b[group][column + i * kDepth / 2]);
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
      Accumulator<T> sum = 0;
      for (int k = 0; k < kDepth; ++k) sum += a[row][k] * b[column][k];
      static_cast<MultiplyOperands<T>*>(lanes[lane])->c[i] += sum;
    }
  }
}

}  // namespace

void load_matrices(std::uint32_t* out, const void* row, bool transposed) {
  require_shared(row, 16);
  LoadOperands operands{out, static_cast<const std::uint16_t*>(row)};
  warp_operation(transposed ? load<true> : load<false>, &operands);
}

template <class T>
void multiply_matrices(Accumulator<T>* c, const std::uint32_t* a, const std::uint32_t* b) {
  MultiplyOperands<T> operands{c, a, b};
  warp_operation(multiply<T>, &operands);
}

using Words = const std::uint32_t*;
template void multiply_matrices<Float16>(float*, Words, Words);
template void multiply_matrices<BFloat16>(float*, Words, Words);
template void multiply_matrices<float>(float*, Words, Words);
template void multiply_matrices<std::int8_t>(std::int32_t*, Words, Words);

}  // namespace dilconv::emulator
