// Pointwise expressions with their sums, and copies, over any strides.
//
// Axes that every tensor lays out alike are merged. Two of those that remain are a block's rows and
// columns, and each instruction runs over a whole block, which stays in the nearest cache. A
// float32 tensor whose columns are adjacent is used in place; any other is staged, transposed if
// need be. Tasks that add to the same sums each have their own *part* of them, so results repeat.
#include <numeric>
#include <span>
#include <utility>

#include "cpu/conv/blocking.h"
#include "cpu/conv/conv_kernels.h"
#include "cpu/runtime/fill.h"
#include "cpu/steps/dimensions.h"

namespace dilconv::cpu {
namespace {

constexpr Index kBlockValues = 1024, kTaskValues = 16384;
constexpr Index kFewestSummedRows = 32;                    // of a task, or the parts would be large
constexpr Index kLine = 16;                                // floats
constexpr Index kRegisterSize = 2 * kBlockValues + kLine;  // rows are padded to whole lines
constexpr int kSum = static_cast<int>(Folding::sum);

// Tensors are numbered as the buffers are.
Dimensions dimensions_of(const PointwiseProblem& problem) {
  std::vector<Shape> strides;
  for (const auto& input : problem.inputs) strides.push_back(input.strides);
  for (const auto& result : problem.results) strides.push_back(result.strides);
  const auto repeats = [&](const Shape& each) {
    int axes = 0;
    for (std::size_t a = 0; a < each.size(); ++a) axes += each[a] == 0 && problem.shape[a] > 1;
    return axes;
  };
  const auto leader = std::ranges::min_element(strides.rbegin(), strides.rend(), {}, repeats);
  return merged_dimensions(problem.shape, strides, strides.rend() - leader - 1);
}

class Pointwise {
 public:
  Pointwise(const PointwiseProblem& problem, const Settings& settings)
      : copies_(kernels_for<float>(settings.isa)),
        kernels_(step_kernels_for(settings.isa)),
        numbers_(problem.numbers),
        instructions_(problem.instructions),
        inputs_(problem.inputs.size()),
        tensors_(inputs_ + problem.results.size()),
        dimensions_(dimensions_of(problem)) {
    for (const auto& input : problem.inputs) dtypes_.push_back(input.dtype);
    for (const auto& result : problem.results) dtypes_.push_back(result.dtype);
    for (const auto& result : problem.results) taken_.push_back(result.operand);
    cut_blocks();
    assign_registers();
  }

  Index tasks() const {
    return count_from(dimensions_, 2) * task_rows_.count * task_columns_.count;
  }
  Index scratch() const { return registers_ * kRegisterSize; }

  // How many elements add up to one of a result's, how many it has, and in how many parts.
  Index terms(int tensor) const { return count_from(dimensions_, 0) / size(tensor); }
  Index size(int tensor) const {
    Index count = 1;
    for (const Dimension& each : dimensions_) count *= each.strides[tensor] == 0 ? 1 : each.size;
    return count;
  }
  Index parts(int tensor) const { return part_of(tasks() - 1, tensor) + 1; }

  void operator()(const Buffers& buffers, Index task, float* scratch) const {
    const Range columns = task_columns_[task % task_columns_.count];
    const Range rows = task_rows_[task / task_columns_.count % task_rows_.count];
    Block block{.scratch = scratch};
    char* origins[PointwiseProblem::kMostTensors];
    for (int i = 0; i < tensors_; ++i) {
      const Index offset =
          offset_of(dimensions_, 2, task / task_columns_.count / task_rows_.count, i) +
          (i < inputs_ ? 0 : part_of(task, i) * size(i));
      origins[i] = static_cast<char*>(buffers[i]) + offset * element_size(dtypes_[i]);
    }
    Rows operands[PointwiseProblem::kMostOperands];
    for (std::size_t n = 0; n < numbers_.size(); ++n) {
      operands[inputs_ + n] = {block.reg(inputs_ + n), 0};
      fill_floats(operands[inputs_ + n].data, block_columns_, numbers_[n]);
    }
    for (Index r = rows.begin; r < rows.end; r += block_rows_) {
      for (Index c = columns.begin; c < columns.end; c += block_columns_) {
        block.height = std::min(block_rows_, rows.end - r);
        block.width = std::min(block_columns_, columns.end - c);
        for (int i = 0; i < tensors_; ++i) {
          void* const at =
              origins[i] + (r * row_step(i) + c * column_step(i)) * element_size(dtypes_[i]);
          // A broadcast input is staged only when it moves.
          const bool stays =
              std::exchange(block.at[i], at) == at && (row_step(i) == 0 || column_step(i) == 0);
          if (!stays && i < inputs_ && !instructions_.empty()) operands[i] = fetch(block, i);
        }
        if (instructions_.empty()) {
          copy(block);
        } else {
          evaluate(block, operands);
          finish(block, operands, r == rows.begin, c == columns.begin);
        }
      }
    }
  }

 private:
  struct Block {
    float* scratch;
    Index height = 0, width = 0;
    void* at[PointwiseProblem::kMostTensors] = {};

    float* reg(int number) const { return scratch + number * kRegisterSize; }
  };
  // Where an instruction writes: straight into a result, or else into a register.
  struct Target {
    int tensor = -1, reg = -1;
  };

  Index column_step(int tensor) const { return dimensions_[0].strides[tensor]; }
  Index row_step(int tensor) const { return dimensions_[1].strides[tensor]; }
  int dtype(int tensor) const { return static_cast<int>(dtypes_[tensor]); }
  bool is_in_place(int tensor) const {
    return dtypes_[tensor] == DType::float32 && column_step(tensor) == 1;
  }
  int first_result() const { return inputs_ + numbers_.size(); }
  int spare() const { return registers_ - 1; }
  Patch patch(const Block& block, int tensor, Index pitch) const {
    return {block.height, block.width, row_step(tensor), column_step(tensor), pitch, false};
  }

  Index part_of(Index task, int tensor) const {
    Index part = 0, count = 1;
    for (std::size_t d = 0; d < dimensions_.size(); ++d) {
      const Index cuts = d > 1 ? dimensions_[d].size : (d ? task_rows_ : task_columns_).count;
      if (dimensions_[d].strides[tensor] == 0) part += task % cuts * count, count *= cuts;
      task /= cuts;
    }
    return part;
  }

  void cut_blocks() {
    // An input that runs another way than the result gives the rows, so that squares transpose.
    bool transposes = false;
    for (int i = 0; i < inputs_ && !transposes; ++i) {
      const auto along =
          std::ranges::find(dimensions_, 1, [&](auto& each) { return each.strides[i]; });
      transposes = std::abs(column_step(i)) > 1 && along != dimensions_.end();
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
    Index fewest_rows = block_rows_;
    for (int i = inputs_; i < tensors_; ++i) {
      if (terms(i) > 1) is_sum_[i] = true;
      if (row_step(i) == 0 && column_step(i) != 0)
        fewest_rows = std::max(fewest_rows, std::min(rows, kFewestSummedRows));
    }
    task_columns_ =
        Chunks(columns, std::max(kTaskValues / fewest_rows, block_columns_), block_columns_);
    task_rows_ =
        Chunks(rows, std::max(kTaskValues / task_columns_.width, fewest_rows), block_rows_);
  }

  // Each input and number has its own, and the last is spare. Others are reused.
  void assign_registers() {
    const int first = registers_ = first_result();
    std::vector<std::size_t> last_use(first + instructions_.size());
    for (std::size_t i = 0; i < instructions_.size(); ++i) {
      for (const int operand : instructions_[i].operands) last_use[operand] = i;
    }
    targets_.resize(instructions_.size());
    for (int i = inputs_; i < tensors_ && !instructions_.empty(); ++i) {
      const int operand = taken_[i - inputs_];
      last_use[operand] = instructions_.size();
      if (!is_sum_[i] && is_in_place(i)) targets_[operand - first].tensor = i;
    }
    std::vector<int> free;
    for (std::size_t i = 0; i < instructions_.size(); ++i) {
      for (std::size_t earlier = 0; earlier < i; ++earlier) {
        if (last_use[first + earlier] == i) free.push_back(targets_[earlier].reg);
      }
      if (targets_[i].tensor >= 0) continue;
      targets_[i].reg = free.empty() ? registers_++ : free.back();
      if (!free.empty()) free.pop_back();
    }
    ++registers_;
  }

  void copy(const Block& block) const {
    const Rows staged =
        is_in_place(1) ? Rows{block.at[1], row_step(1)} : Rows{block.reg(spare()), pitch_};
    auto* const values = static_cast<float*>(staged.data);
    copies_.load[dtype(0)](block.at[0], values, patch(block, 0, staged.step));
    if (!is_in_place(1)) copies_.store[dtype(1)](block.at[1], values, patch(block, 1, pitch_));
  }

  Rows fetch(const Block& block, int input) const {
    if (is_in_place(input)) return {block.at[input], row_step(input)};
    Patch part = patch(block, input, pitch_);
    float* const staged = block.reg(input);
    if (part.row_stride == 0) part.rows = 1;
    if (part.column_stride == 0 && dtypes_[input] == DType::float32) {
      for (Index r = 0; r < part.rows; ++r) {
        fill_floats(staged + r * pitch_, pitch_,
                    static_cast<float*>(block.at[input])[r * part.row_stride]);
      }
    } else {
      copies_.load[dtype(input)](block.at[input], staged, part);
    }
    return {staged, part.row_stride == 0 ? 0 : pitch_};
  }

  void map(Function function, const Map& arguments) const {
    kernels_.map[static_cast<int>(function)](arguments);
  }

  void evaluate(const Block& block, Rows* operands) const {
    Rows* next = operands + first_result();
    for (std::size_t i = 0; i < instructions_.size(); ++i, ++next) {
      const auto& [function, given] = instructions_[i];
      const auto [tensor, reg] = targets_[i];
      *next = tensor < 0 ? Rows{block.reg(reg), pitch_} : Rows{block.at[tensor], row_step(tensor)};
      map(function, {operands[given[0]], operands[given[1]], operands[given[2]], *next,
                     block.height, block.width});
    }
  }

  // The flags tell whether the block is in its task's first rows, and first columns.
  void finish(const Block& block, const Rows* operands, bool is_top, bool is_left) const {
    for (int i = inputs_; i < tensors_; ++i) {
      const int operand = taken_[i - inputs_], direct = targets_[operand - first_result()].tensor;
      Rows values = operands[operand];
      if (is_sum_[i]) {
        add_up(block, i, values, (is_top || row_step(i) != 0) && (is_left || column_step(i) != 0));
      } else if (direct != i) {
        if (direct >= 0) {  // a store reads whole vectors
          const Rows staged{block.reg(spare()), pitch_};
          map(Function::none, {values, values, values, staged, block.height, block.width});
          values = staged;
        }
        copies_.store[dtype(i)](block.at[i], static_cast<float*>(values.data),
                                patch(block, i, pitch_));
      }
    }
  }

  void add_up(const Block& block, int tensor, Rows values, bool starts) const {
    float* const folded = block.reg(spare());
    Index rows = block.height, width = block.width, step = column_step(tensor);
    if (step == 0) {
      kernels_.fold_columns[kSum](folded, values, rows, width);
      width = std::exchange(rows, 1), step = row_step(tensor), values = {folded, 0};
      if (step == 0) kernels_.fold_columns[kSum](folded, values, 1, std::exchange(width, 1));
    } else if (row_step(tensor) == 0 && rows > 1) {
      kernels_.fold_rows[kSum](folded, values, std::exchange(rows, 1), width);
      values = {folded, 0};
    }
    const Rows sums{block.at[tensor], row_step(tensor)};
    if (step == 1)
      return map(starts ? Function::none : Function::add, {values, sums, sums, sums, rows, width});
    for (Index r = 0; r < rows; ++r) {
      for (Index c = 0; c < width; ++c) {
        float& sum = static_cast<float*>(sums.data)[r * sums.step + c * step];
        sum = (starts ? 0 : sum) + static_cast<float*>(values.data)[r * values.step + c];
      }
    }
  }

  const Kernels<float>& copies_;
  const StepKernels& kernels_;
  std::vector<float> numbers_;
  std::vector<Instruction> instructions_;
  int inputs_, tensors_, registers_;
  Dimensions dimensions_;
  std::vector<DType> dtypes_;
  bool is_sum_[PointwiseProblem::kMostTensors] = {};
  std::vector<int> taken_;  // the operand of each result
  std::vector<Target> targets_;
  Index block_columns_, block_rows_, pitch_;
  Chunks task_columns_, task_rows_;
};

// Has the plan write a result's parts into its workspace, and then adds them up.
void add_parts(Plan& plan, int tensor, Index parts, Index size, const Settings& settings) {
  const Plan fold = plan_fold({1, parts, size, 0, size, Folding::sum}, settings);
  const std::size_t at = round_up(std::max(plan.workspace, fold.workspace), kWorkspaceAlignment);
  plan.workspace = at + parts * size * sizeof(float);
  plan.run = [=, run = std::move(plan.run)](const Buffers& buffers, const Launch& launch) {
    Buffers own = buffers;
    own.set(tensor, static_cast<std::byte*>(launch.workspace) + at);
    run(own, launch);
    fold.run({own[tensor], buffers[tensor]}, launch);
  };
}

void divide(Plan& plan, int tensor, Index size, float divisor) {
  plan.run = [=, run = std::move(plan.run)](const Buffers& buffers, const Launch& launch) {
    run(buffers, launch);
    for (float& sum : std::span(static_cast<float*>(buffers[tensor]), size)) sum /= divisor;
  };
}

}  // namespace

Plan plan_pointwise(const PointwiseProblem& problem, const Settings& settings) {
  const Pointwise pointwise(problem, settings);
  const double values =
      std::accumulate(problem.shape.begin(), problem.shape.end(), 1.0, std::multiplies());
  Plan plan =
      plan_tasks(problem.instructions.empty() ? "copy" : "pointwise",
                 workers_to_move(values * (1 + problem.instructions.size() / 2.0), settings),
                 pointwise.tasks(), pointwise.scratch(), pointwise);
  for (int r = 0, i = problem.inputs.size(); r < std::ssize(problem.results); ++r, ++i) {
    if (pointwise.parts(i) > 1) add_parts(plan, i, pointwise.parts(i), pointwise.size(i), settings);
    if (problem.results[r].averages && pointwise.terms(i) > 1)
      divide(plan, i, pointwise.size(i), pointwise.terms(i));
  }
  return plan;
}

}  // namespace dilconv::cpu
