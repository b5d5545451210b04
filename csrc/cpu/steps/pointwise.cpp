// Pointwise expressions and copies, over any strides.
//
// Axes that every tensor lays out alike are merged. Two of those that remain are a block's rows and
// columns, and each instruction runs over a whole block, which stays in the nearest cache. A tensor
// whose columns are adjacent is used in place; any other is staged, transposed if need be.
#include <numeric>

#include "cpu/conv/blocking.h"
#include "cpu/conv/conv_kernels.h"
#include "cpu/runtime/fill.h"
#include "cpu/simd/scalar.h"
#include "cpu/steps/steps.h"

namespace dilconv::cpu {
namespace {

constexpr Index kBlockValues = 1024, kTaskValues = 16384;
constexpr Index kLine = 16;                                // floats
constexpr Index kRegisterSize = 2 * kBlockValues + kLine;  // rows are padded to whole lines
constexpr int kFloat32 = static_cast<int>(DType::float32);

struct Dimension {
  Index size;
  Shape strides;  // of each tensor
};

// Innermost first, by the last tensor's strides. There are at least two.
std::vector<Dimension> merged_dimensions(const Shape& shape, const std::vector<Shape>& strides) {
  std::vector<Dimension> all, merged;
  for (std::size_t a = 0; a < shape.size(); ++a) {
    if (shape[a] == 1) continue;
    all.push_back({shape[a], {}});
    for (const Shape& each : strides) all.back().strides.push_back(each[a]);
  }
  std::ranges::stable_sort(all, {}, [](const Dimension& each) { return each.strides.back(); });
  for (const Dimension& outer : all) {
    const auto continues = [&](Index inner, Index next) {
      return inner * merged.back().size == next;
    };
    if (!merged.empty() && std::ranges::equal(merged.back().strides, outer.strides, continues)) {
      merged.back().size *= outer.size;
    } else {
      merged.push_back(outer);
    }
  }
  while (merged.size() < 2) merged.push_back({1, Shape(strides.size(), merged.empty())});
  return merged;
}

// Where a tensor's element lies, given its number along the dimensions from `first` on.
Index offset_of(const std::vector<Dimension>& dimensions, std::size_t first, Index number,
                std::size_t tensor) {
  Index offset = 0;
  for (std::size_t d = first; d < dimensions.size(); number /= dimensions[d++].size) {
    offset += number % dimensions[d].size * dimensions[d].strides[tensor];
  }
  return offset;
}

Index count_from(const std::vector<Dimension>& dimensions, std::size_t first) {
  Index count = 1;
  for (std::size_t d = first; d < dimensions.size(); ++d) count *= dimensions[d].size;
  return count;
}

class Pointwise {
 public:
  Pointwise(const PointwiseProblem& problem, const Settings& settings)
      : copies_(kernels_for<float>(settings.isa)),
        kernels_(step_kernels_for(settings.isa)),
        numbers_(problem.numbers),
        instructions_(problem.instructions),
        inputs_(problem.strides.size() - 1),
        dimensions_(merged_dimensions(problem.shape, problem.strides)) {
    // An input that runs another way than the result gives the rows, so that squares transpose.
    bool transposes = false;
    for (int i = 0; i < inputs_ && !transposes; ++i) {
      const auto along =
          std::ranges::find(dimensions_, 1, [&](auto& each) { return each.strides[i]; });
      transposes = std::abs(dimensions_[0].strides[i]) > 1 && along != dimensions_.end();
      if (transposes) std::rotate(dimensions_.begin() + 1, along, along + 1);
    }
    if (dimensions_[0].size < kLine / 2 && dimensions_[1].size > 2 * dimensions_[0].size) {
      std::swap(dimensions_[0], dimensions_[1]);
      transposes = true;
    }
    const Index columns = dimensions_[0].size, rows = dimensions_[1].size;
    block_columns_ = std::min(
        columns, transposes ? kBlockValues / std::min(rows, kLine) / kLine * kLine : kBlockValues);
    pitch_ = round_up(block_columns_, kLine);
    block_rows_ = std::min(rows, std::max<Index>(kBlockValues / pitch_, 1));
    if (transposes && block_rows_ > kLine) block_rows_ = block_rows_ / kLine * kLine;
    task_columns_ =
        Chunks(columns, std::max(kTaskValues / block_rows_, block_columns_), block_columns_);
    task_rows_ =
        Chunks(rows, std::max(kTaskValues / task_columns_.width, block_rows_), block_rows_);
    assign_registers();
  }

  Index tasks() const {
    return count_from(dimensions_, 2) * task_rows_.count * task_columns_.count;
  }
  Index scratch() const { return registers_ * kRegisterSize; }

  void operator()(const Buffers& buffers, Index task, float* scratch) const {
    const Range columns = task_columns_[task % task_columns_.count];
    const Range rows = task_rows_[task / task_columns_.count % task_rows_.count];
    float* origins[PointwiseProblem::kMostInputs + 1];
    for (int i = 0; i <= inputs_; ++i) {
      origins[i] = static_cast<float*>(buffers[i]) +
                   offset_of(dimensions_, 2, task / task_columns_.count / task_rows_.count, i);
    }
    Rows operands[PointwiseProblem::kMostOperands];
    for (std::size_t n = 0; n < numbers_.size(); ++n) {
      operands[inputs_ + n] = {scratch + (inputs_ + n) * kRegisterSize, 0};
      fill_floats(operands[inputs_ + n].data, block_columns_, numbers_[n]);
    }
    for (Index r = rows.begin; r < rows.end; r += block_rows_) {
      for (Index c = columns.begin; c < columns.end; c += block_columns_) {
        const Index height = std::min(block_rows_, rows.end - r),
                    width = std::min(block_columns_, columns.end - c);
        const auto at = [&](int i) { return origins[i] + r * row_step(i) + c * column_step(i); };
        const auto patch = [&](int i, Index pitch) {
          return Patch{height, width, row_step(i), column_step(i), pitch, false};
        };
        const bool in_place = column_step(inputs_) == 1;
        const Rows result = in_place ? Rows{at(inputs_), row_step(inputs_)}
                                     : Rows{scratch + (registers_ - 1) * kRegisterSize, pitch_};
        if (instructions_.empty()) {
          copies_.load[kFloat32](at(0), static_cast<float*>(result.data), patch(0, result.step));
        } else {
          for (int i = 0; i < inputs_; ++i)
            operands[i] = fetch(at(i), patch(i, pitch_), scratch + i * kRegisterSize);
          evaluate(operands, result, height, width, scratch);
        }
        if (!in_place)
          copies_.store[kFloat32](at(inputs_), static_cast<float*>(result.data),
                                  patch(inputs_, pitch_));
      }
    }
  }

 private:
  Index column_step(int tensor) const { return dimensions_[0].strides[tensor]; }
  Index row_step(int tensor) const { return dimensions_[1].strides[tensor]; }

  // Each input and number has its own, and the staged result the last. Others are reused.
  void assign_registers() {
    const int first = registers_ = inputs_ + numbers_.size();
    std::vector<std::size_t> last_use(first + instructions_.size());
    for (std::size_t i = 0; i < instructions_.size(); ++i) {
      for (const int operand : instructions_[i].operands) last_use[operand] = i;
    }
    std::vector<int> free;
    for (std::size_t i = 0; i + 1 < instructions_.size(); ++i) {
      for (std::size_t earlier = 0; earlier < i; ++earlier) {
        if (last_use[first + earlier] == i) free.push_back(targets_[earlier]);
      }
      targets_.push_back(free.empty() ? registers_++ : free.back());
      if (!free.empty()) free.pop_back();
    }
    ++registers_;
  }

  Rows fetch(float* source, Patch patch, float* staged) const {
    if (patch.column_stride == 1) return {source, patch.row_stride};
    if (patch.row_stride == 0) patch.rows = 1;
    for (Index r = 0; patch.column_stride == 0 && r < patch.rows; ++r) {
      fill_floats(staged + r * pitch_, round_up(patch.columns, kLine),
                  source[r * patch.row_stride]);
    }
    if (patch.column_stride != 0) copies_.load[kFloat32](source, staged, patch);
    return {staged, patch.row_stride == 0 ? 0 : pitch_};
  }

  void evaluate(Rows* operands, Rows result, Index rows, Index width, float* scratch) const {
    Rows* next = operands + inputs_ + numbers_.size();
    for (std::size_t i = 0; i < instructions_.size(); ++i, ++next) {
      const auto& [function, given] = instructions_[i];
      *next = i < targets_.size() ? Rows{scratch + targets_[i] * kRegisterSize, pitch_} : result;
      kernels_.map[static_cast<int>(function)](
          {operands[given[0]], operands[given[1]], operands[given[2]], *next, rows, width});
    }
  }

  const Kernels<float>& copies_;
  const StepKernels& kernels_;
  std::vector<float> numbers_;
  std::vector<Instruction> instructions_;
  int inputs_, registers_;
  std::vector<Dimension> dimensions_;
  std::vector<int> targets_;  // the register of each instruction but the last
  Index block_columns_, block_rows_, pitch_;
  Chunks task_columns_, task_rows_;
};

}  // namespace

Plan plan_pointwise(const PointwiseProblem& problem, const Settings& settings) {
  const Pointwise pointwise(problem, settings);
  const double values =
      std::accumulate(problem.shape.begin(), problem.shape.end(), 1.0, std::multiplies());
  return plan_tasks(problem.instructions.empty() ? "copy" : "pointwise",
                    workers_to_move(values * (1 + problem.instructions.size() / 2.0), settings),
                    pointwise.tasks(), pointwise.scratch(), pointwise);
}

Plan plan_conversion(const Shape& shape, DType from, const Shape& from_strides, DType to,
                     const Shape& to_strides, const Settings& settings) {
  const std::vector<Dimension> dimensions = merged_dimensions(shape, {from_strides, to_strides});
  const Chunks parts(dimensions[0].size, kTaskValues, 1);
  const Conversion convert = conversion_for(from, to);
  return plan_tasks("convert", workers_to_move(4.0 * count_from(dimensions, 0), settings),
                    count_from(dimensions, 1) * parts.count, 0,
                    [=](const Buffers& buffers, Index task, float*) {
                      const Range part = parts[task % parts.count];
                      const auto start = [&](int tensor, DType dtype) {
                        const Index offset = offset_of(dimensions, 1, task / parts.count, tensor) +
                                             part.begin * dimensions[0].strides[tensor];
                        return static_cast<char*>(buffers[tensor]) + offset * element_size(dtype);
                      };
                      convert(start(0, from), dimensions[0].strides[0], start(1, to),
                              dimensions[0].strides[1], part.size());
                    });
}

}  // namespace dilconv::cpu
