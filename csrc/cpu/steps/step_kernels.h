// The vector kernels of everything in a network but its convolutions and pools: one table per
// instruction set and Real. They touch nothing outside the rows that they are given.
#pragma once

#include "core/functions.h"
#include "cpu/targets/dispatch.h"

namespace dilconv::cpu {

// Row r starts r * step elements after `data`. A step of 0 repeats one row.
struct Rows {
  void* data;
  Index step;
};

// result = f(x, b, c), of which f reads its operand_count(). `result` may be any of them.
struct Map {
  Rows x, b, c, result;
  Index rows, width;
};

enum class Folding { sum, max, min };
constexpr int kFoldings = 3;

// One term of a weighted sum.
struct Tap {
  Index offset;
  float weight;
};

// For each result i: the sum over taps[starts[i]] to taps[starts[i + 1]] of a weight times the
// `width` adjacent values at its offset. Results lie `step` apart.
struct Weighing {
  const float* source;
  float* target;
  const Tap* taps;
  const Index* starts;
  Index count, step, width;
};

// (x - mean) / sqrt(variance + epsilon) * weight + bias along each row. The last two may be null.
struct Normalizing {
  Rows x, result;
  const float *weight, *bias;
  Index rows, width;
  float epsilon;
};

struct StepKernels {
  int lanes;
  void (*map[kFunctions])(const Map&);
  // The rest are float only. Each folds `rows` rows of `width` values: into one row, or else each
  // into one value.
  void (*fold_rows[kFoldings])(float* result, Rows values, Index rows, Index width);
  void (*fold_columns[kFoldings])(float* result, Rows values, Index rows, Index width);
  void (*weigh)(const Weighing&);
  void (*normalize)(const Normalizing&);
};

DILCONV_IN_EACH_TARGET(const StepKernels& step_kernels(DType dtype))

// `dtype` is float32 or float64.
inline const StepKernels& step_kernels_for(Isa isa, DType dtype = DType::float32) {
  return DILCONV_ON_TARGET(isa, step_kernels(dtype));
}

}  // namespace dilconv::cpu
