// A network as a list of steps, for inputs of any size that it allows.
//
// *Values* are tensors, numbered: the inputs, the constants, then the result of each step. They
// have shapes but no strides, which a Schedule gives them. docs/file-format.md has each step's
// arguments.
#pragma once

#include "cpu/steps/steps.h"
#include "engine/words.h"

namespace dilconv::engine {

using cpu::Shape;

constexpr Index kMostRank = 8;
constexpr Index kLargestSize = (Index{1} << 40) - 1;  // of a size, and of an element count

// Saved files hold the numbers of these two.
enum class SizeKind { number, of_input, add, multiply, floor_divide, minimum, maximum, scale };
enum class StepKind {
  permute,
  slice,
  reshape,
  expand,
  unfold,  // views
  concatenate,
  convolve,
  pool,
  map,
  convert,
  fold,
  moments,
  layer_norm,
  resize,
  lookup,
  count,
  recur,
  fourier,
  noise,
  take,
  weight_grad,
};
constexpr const char* kStepNames[] = {
    "permute", "slice", "reshape", "expand",  "unfold",  "concatenate", "convolve",
    "pool",    "map",   "convert", "fold",    "moments", "layer_norm",  "resize",
    "lookup",  "count", "recur",   "fourier", "noise",   "take",        "weight_grad"};

// An integer that follows from the inputs' shapes. `a` and `b` are earlier sizes, except that a
// `number` is a, `of_input` is axis b of input a, and the b of `scale` is a double's bits.
struct SizeRule {
  SizeKind kind;
  Index a, b;
};

struct Step {
  StepKind kind;
  std::string layer;
  std::vector<Index> inputs;  // values, or -1 for an optional one that is absent
  std::vector<Index> numbers;
  std::vector<Index> sizes;  // the numbers of SizeRules
  std::vector<double> reals;
};

struct Input {
  std::string name;
  DType dtype;
  std::vector<Index> sizes;
};

// Dense, with its axes in this order.
struct Constant {
  DType dtype;
  Shape shape;
  DimOrder order;

  Index bytes() const;
};

struct Output {
  std::string name;
  Index value;
  DimOrder order;  // if empty, the planner chooses
};

struct Program {
  // Checks all that does not depend on the inputs' sizes. Throws ArgumentError.
  explicit Program(Words& words);

  Index first_result() const { return inputs.size() + constants.size(); }
  // The value of each rule. Throws ArgumentError unless the program takes these shapes.
  std::vector<Index> evaluate(std::span<const Shape> input_shapes) const;

  std::vector<SizeRule> sizes;
  std::vector<Index> requirements;  // sizes that may not be negative
  std::vector<Input> inputs;
  std::vector<Constant> constants;
  std::vector<Step> steps;
  std::vector<Output> outputs;
};

// Throws ArgumentError past kLargestSize.
Index element_count(const Shape&);
Shape dense(const Shape&, const DimOrder&);
std::string text_of(const Shape&);

}  // namespace dilconv::engine
