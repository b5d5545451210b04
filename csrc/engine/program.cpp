#include "engine/program.h"

#include <cmath>

namespace dilconv::engine {
namespace {

DType read_dtype(Words& words) {
  return static_cast<DType>(words.number(0, static_cast<Index>(DType::boolean), "a dtype"));
}

DimOrder read_order(Words& words) {
  const std::vector<Index> axes = words.numbers(0, kMostRank - 1, "an axis");
  const DimOrder order(axes.begin(), axes.end());
  if (!std::ranges::is_permutation(order,
                                   memory_order(std::min<Index>(order.size(), kMostRank), false))) {
    Words::damaged("an order does not list each axis once");
  }
  return order;
}

SizeRule read_size(Words& words, Index earlier) {
  const auto kind =
      static_cast<SizeKind>(words.number(0, static_cast<Index>(SizeKind::scale), "a size's kind"));
  const bool is_leaf = kind == SizeKind::number || kind == SizeKind::of_input;
  const Index a = is_leaf ? words.number(-kLargestSize, kLargestSize, "a size")
                          : words.index(earlier, "a size's operand");
  return {
      kind, a,
      is_leaf || kind == SizeKind::scale ? words.word() : words.index(earlier, "a size's operand")};
}

// In a type that cannot overflow.
double combine(const SizeRule& rule, const std::vector<Index>& values) {
  const double a = values[rule.a];
  if (rule.kind == SizeKind::scale) return std::floor(a * std::bit_cast<double>(rule.b));
  const Index b = values[rule.b];
  if (rule.kind == SizeKind::floor_divide) return b > 0 ? floor_div(values[rule.a], b) : NAN;
  if (rule.kind == SizeKind::add) return a + b;
  if (rule.kind == SizeKind::multiply) return a * b;
  return rule.kind == SizeKind::minimum ? std::min<double>(a, b) : std::max<double>(a, b);
}

}  // namespace

Index element_count(const Shape& shape) {
  double count = 1;
  for (const Index size : shape) count *= std::max<Index>(size, 1);
  if (std::ssize(shape) > kMostRank || count > kLargestSize ||
      std::ranges::any_of(shape, [](Index n) { return n < 0; })) {
    refuse("a tensor cannot have shape ", text_of(shape), ": the limits are ", kMostRank,
           " axes and 2^40 elements");
  }
  return std::ranges::count(shape, 0) ? 0 : static_cast<Index>(count);
}

Shape dense(const Shape& shape, const DimOrder& order) {
  return values(dense_strides(Sizes(shape.begin(), shape.end()), order));
}

std::string text_of(const Shape& shape) { return text(Sizes(shape.begin(), shape.end())); }

Index Constant::bytes() const { return element_count(shape) * element_size(dtype); }

Program::Program(Words& words) {
  Index known = 0;
  sizes = words.list([&] { return read_size(words, known++); });
  const auto read_sizes = [&] { return words.numbers(0, known - 1, "a size's number"); };
  requirements = read_sizes();
  inputs = words.list([&] { return Input{words.text(), read_dtype(words), read_sizes()}; });
  for (const SizeRule& rule : sizes) {
    if (rule.kind != SizeKind::of_input) continue;
    if (!Range{0, std::ssize(inputs)}.contains(rule.a) ||
        !Range{0, std::ssize(inputs[rule.a].sizes)}.contains(rule.b)) {
      Words::damaged("a size names an axis that no input has");
    }
  }
  constants = words.list([&] {
    Constant constant{read_dtype(words), words.numbers(0, kLargestSize, "a constant's size"),
                      read_order(words)};
    if (constant.order.size() != constant.shape.size())
      Words::damaged("a constant's order has another rank");
    element_count(constant.shape);
    return constant;
  });
  Index values = first_result();
  steps = words.list([&] {
    return Step{static_cast<StepKind>(words.index(std::size(kStepNames), "a step's kind")),
                words.text(),
                words.numbers(-1, values++ - 1, "a step's input"),
                words.numbers(-kLargestSize, kLargestSize, "a step's number"),
                read_sizes(),
                words.list([&] { return words.real(); })};
  });
  outputs = words.list(
      [&] { return Output{words.text(), words.index(values, "an output"), read_order(words)}; });
}

std::vector<Index> Program::evaluate(std::span<const Shape> shapes) const {
  if (shapes.size() != inputs.size()) {
    refuse("the model takes ", std::ssize(inputs), " inputs, got ", std::ssize(shapes));
  }
  Names given;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    element_count(shapes[i]);
    given.push_back(text_of(shapes[i]));
    if (shapes[i].size() == inputs[i].sizes.size()) continue;
    refuse("input ", quoted(inputs[i].name), " must have ", std::ssize(inputs[i].sizes),
           " axes, got shape ", given[i]);
  }
  const auto refuse_shapes = [&] {
    refuse("the model was not exported for inputs of shape ", joined(given, " and "));
  };
  std::vector<Index> values;
  for (const SizeRule& rule : sizes) {
    const double value = rule.kind == SizeKind::number     ? rule.a
                         : rule.kind == SizeKind::of_input ? shapes[rule.a][rule.b]
                                                           : combine(rule, values);
    if (!(std::abs(value) <= kLargestSize)) refuse_shapes();
    values.push_back(static_cast<Index>(value));
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    for (Index axis = 0; axis < std::ssize(shapes[i]); ++axis) {
      if (const Index wanted = values[inputs[i].sizes[axis]]; shapes[i][axis] != wanted) {
        refuse("input ", quoted(inputs[i].name), " must have size ", wanted, " on axis ", axis,
               ", got shape ", given[i]);
      }
    }
  }
  for (const Index size : requirements) {
    if (values[size] < 0) refuse_shapes();
  }
  return values;
}

}  // namespace dilconv::engine
