// Plans for everything in a network but its convolutions and pools. Values are float32 unless a
// problem says otherwise, no size is zero, and strides count elements.
#pragma once

#include <optional>

#include "core/norm_problem.h"
#include "cpu/steps/step_kernels.h"

namespace dilconv::cpu {

using Shape = std::vector<Index>;

// Operands are numbered: the inputs, then the numbers, then the results of earlier instructions.
struct Instruction {
  Function function;
  int operands[3];
};

// Expressions of each element and their sums, in one pass. Without instructions it copies its one
// input. The buffers are the inputs and then the results, in float32 or a half type. A result may
// be an input that has its strides, and that no later instruction reads.
struct PointwiseProblem {
  static constexpr int kMostTensors = 16, kMostOperands = 128;

  struct Input {
    DType dtype;
    Shape strides;  // may be zero or negative
  };
  struct Result {
    DType dtype;
    Shape strides;    // it is summed along axes of stride 0, and then dense and float32
    int operand = 0;  // an instruction's
    bool averages = false;
  };

  Shape shape;
  std::vector<Input> inputs;
  std::vector<Result> results;
  std::vector<float> numbers{};
  std::vector<Instruction> instructions{};
};
Plan plan_pointwise(const PointwiseProblem&, const Settings&);

// A copy between any two dtypes but the half ones, as C converts them. The buffers are the source
// and the result.
Plan plan_conversion(const Shape& shape, DType from, const Shape& from_strides, DType to,
                     const Shape& to_strides, const Settings&);

// Folds the middle axis of [outer][folded][inner] into a dense [outer][inner]. The last axis of the
// source that is longer than 1 has stride 1. The buffers are the source and the result.
struct FoldProblem {
  Index outer, folded, inner;
  Index outer_stride, folded_stride;
  Folding folding;
  bool averages = false;
  bool locates = false;  // the result is the int64 position of the first extreme
};
Plan plan_fold(const FoldProblem&, const Settings&);

// The buffers are x, the result, the weight and the bias.
Plan plan_layer_norm(Index rows, Index width, Index x_stride, Index result_stride, float epsilon,
                     const Settings&);

// Adds a tensor of any float type to the Moments in its second buffer.
Plan plan_moment_sums(const MomentsProblem&, const Settings&);
std::vector<Plan> plan_moments(const MomentsProblem&, const Settings&);

// How results along an axis are made from its cells: each has taps[starts[i]] to taps[starts[i +
// 1]], whose offsets are cells, in rising order.
struct ResizeAxis {
  std::vector<Tap> taps;
  std::vector<Index> starts{0};

  Index results() const { return std::ssize(starts) - 1; }
  // The gradient of this axis, which has so many cells.
  ResizeAxis transposed(Index cells) const;
};

// Saved files hold these numbers.
enum class Resizing { nearest, linear, cubic, average, nearest_exact };

// As torch resizes. `factor` is the scale factor that it was asked for, or 0 if it was given a
// size.
ResizeAxis resize_axis(Resizing, Index cells, Index results, double factor, bool align_corners);

// Both tensors have their channels adjacent, or both their rows' cells. The buffers are the source
// and the result.
struct ResizeProblem {
  Index batch, channels;
  ResizeAxis axes[kAxes];
  Strides source, result;
  bool channels_last;
};
Plan plan_resize(ResizeProblem, const Settings&);

// Rows of a dense table, by dense int64 indices. The buffers are those two and the result. Its run
// throws std::out_of_range before it writes anything. If it `wraps`, a negative index counts from
// the end.
Plan plan_lookup(Index rows, Index width, Index indices, bool wraps, const Settings&);

// The threads worth waking to move this many floats.
int workers_to_move(double values, const Settings&);
// A plan that calls body(buffers, task, scratch), where each worker has so many floats of scratch.
using StepTask = std::function<void(const Buffers&, Index task, float* scratch)>;
Plan plan_tasks(const char* name, int workers, Index tasks, Index scratch, StepTask body);

}  // namespace dilconv::cpu
