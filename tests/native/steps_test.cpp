// The CPU's steps between convolutions, against plain loops.
#include "cpu/steps/steps.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "checker.h"
#include "operands.h"
#include "reference.h"

namespace dilconv::test {
namespace {

using std::to_string;

constexpr int kCases = 240;
constexpr double kLimit = 3e-6;
constexpr Index kMostElements = 40000;

Index count_of(const Shape& shape) { return shape[0] * shape[1] * shape[2] * shape[3] * shape[4]; }

// Sizes around a vector, a cache line and a block.
Index draw_size(Random& random) {
  return random.pick({1, 2, 3, 7, 8, 15, 16, 17, 33, 64, 100, 1023, 1025, 2500, 17000});
}

Shape draw_shape(Random& random) {
  for (;;) {
    const Shape shape{random.between(1, 3), draw_size(random), random.pick({1, 1, 2, 5}),
                      random.pick({1, 1, 3, 18}), draw_size(random)};
    if (count_of(shape) <= kMostElements) return shape;
  }
}

Format draw_dense_format(Random& random) {
  return random.pick({Format::channels_first, Format::channels_last});
}

// Quarters, whose sums and products are exact.
Tensor make_tensor(const Shape& shape, Format format, Random& random,
                   DType dtype = DType::float32) {
  Tensor tensor(dtype, shape, format, random);
  tensor.fill([&] { return random.between(-8, 8) / 4.0; });
  return tensor;
}

Tensor make_row(Index size, Random& random, DType dtype = DType::float32) {
  return make_tensor({1, 1, 1, 1, size}, Format::channels_first, random, dtype);
}

cpu::Shape strides_of(const Tensor& tensor) {
  const Strides& s = tensor.strides();
  return {s.batch, s.channel, s.spatial[0], s.spatial[1], s.spatial[2]};
}

std::string text_of(std::span<const Index> sizes) {
  std::string text;
  for (const Index size : sizes) text += " " + to_string(size);
  return text;
}

// Plans and runs a step in every configuration.
void check(const std::string& description, const std::function<Plan(const Settings&)>& plan,
           const std::vector<Memory>& buffers, Tensor& result, const Values& expected, double limit,
           Random& random, DType dtype = DType::float32) {
  for (const Configuration& configuration : configurations(random.between(0, 29))) {
    describe_case(description + "\n  " + configuration.name);
    result.poison();
    execute(plan(configuration.settings), buffers);
    compare("result", result, expected, dtype, limit, 1);
  }
}

// Any function comes last, after exact ones, so that no rounding can flip a comparison.
cpu::Instruction draw_instruction(int operands, bool last, unsigned turn, Random& random) {
  using enum Function;
  const auto operand = [&] { return static_cast<int>(random.between(0, operands - 1)); };
  return {last ? static_cast<Function>(turn % kFunctions)
               : random.pick({add, subtract, multiply, maximum, greater, select}),
          {operand(), operand(), operand()}};
}

// Along the axes that have size 1 in `kept`.
Values summed(const Values& values, const Shape& shape, const Shape& kept, bool averages) {
  Values sums(count_of(kept));
  for (Index i = 0; i < std::ssize(values); ++i) {
    Index at = 0;
    for (Index a = shape.size() - 1, rest = i, step = 1; a >= 0;
         rest /= shape[a], step *= kept[a--])
      at += rest % shape[a] % kept[a] * step;
    sums[at] += values[i] / (averages ? values.size() / sums.size() : 1);
  }
  return sums;
}

void run_pointwise_case(unsigned turn, Random& random, bool copies) {
  const Shape shape = draw_shape(random);
  const Format format = draw_dense_format(random);
  cpu::PointwiseProblem problem{{shape.begin(), shape.end()}, {}, {}};
  const auto draw_dtype = [&] {
    return random.pick({DType::float32, DType::float32, DType::bfloat16, DType::float16});
  };
  std::vector<Tensor> tensors;
  std::vector<Values> operands;
  for (Index i = copies ? 1 : random.between(1, 4); i > 0; --i) {
    const Format own = random.one_in(3) ? Format::broadcast : draw_format(format, false, random);
    const DType dtype = draw_dtype();
    tensors.push_back(make_tensor(shape, own, random, dtype));
    problem.inputs.push_back({dtype, strides_of(tensors.back())});
    operands.push_back(tensors.back().values());
  }
  for (Index i = copies ? 0 : random.between(0, 2); i > 0; --i) {
    problem.numbers.push_back(random.between(-8, 8) / 4.0f);
    operands.emplace_back(count_of(shape), problem.numbers.back());
  }
  std::string text = "pointwise" + text_of(shape);
  for (Index left = copies ? 0 : random.between(1, 4); left > 0; --left) {
    problem.instructions.push_back(draw_instruction(operands.size(), left == 1, turn, random));
    const auto& [function, at] = problem.instructions.back();
    Values values(count_of(shape));
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = round_to(DType::float32, evaluate(function, operands[at[0]][i],
                                                    operands[at[1]][i], operands[at[2]][i]));
    }
    operands.push_back(std::move(values));
    text += " " + std::string(kFunctionNames[static_cast<int>(function)]);
  }
  // The last instruction is stored, and earlier ones are stored or summed too.
  std::vector<Values> expected;
  for (Index more = copies ? 0 : std::ssize(problem.instructions) - 1, i = 0; i <= more; ++i) {
    const int operand = operands.size() - 1 - (i > 0 ? random.between(1, more) : 0);
    Shape kept = shape;
    for (Index& size : kept) size = i > 0 && random.one_in(2) ? 1 : size;
    const bool sums = kept != shape;
    const DType dtype = sums || i == 0 ? DType::float32 : draw_dtype();
    tensors.emplace_back(dtype, kept, sums ? format : draw_format(format, true, random), random);
    cpu::Shape strides = strides_of(tensors.back());
    for (std::size_t a = 0; a < kept.size(); ++a) strides[a] *= kept[a] == shape[a];
    problem.results.push_back({dtype, strides, operand, random.one_in(2)});
    expected.push_back(summed(operands[operand], shape, kept, problem.results.back().averages));
    for (double& value : expected.back()) value = round_to(dtype, value);
  }
  std::vector<Memory> buffers;
  for (const Tensor& tensor : tensors) {
    buffers.push_back(tensor.memory());
    text += "; " + tensor.describe();
  }
  const auto plan = [&](const Settings& settings) { return plan_pointwise(problem, settings); };
  for (std::size_t r = 0; r < expected.size(); ++r) {
    check(text, plan, buffers, tensors[problem.inputs.size() + r], expected[r], copies ? 0 : kLimit,
          random, problem.results[r].dtype);
  }
}

void run_conversion_case(Random& random) {
  const Shape shape = draw_shape(random);
  const DType from = random.pick({DType::float32, DType::float64, DType::int8});
  const DType to = random.pick({DType::float32, DType::float64, DType::int8});
  const Format format = draw_dense_format(random);
  const Tensor source = make_tensor(shape, draw_format(format, false, random), random, from);
  Tensor result(to, shape, draw_format(format, true, random), random);
  const auto plan = [&](const Settings& settings) {
    return cpu::plan_conversion({shape.begin(), shape.end()}, from, strides_of(source), to,
                                strides_of(result), settings);
  };
  check("conversion" + text_of(shape), plan, {source.memory(), result.memory()}, result,
        source.values(), 0, random, to);
}

void run_fold_case(Random& random) {
  cpu::FoldProblem p{};
  do p.outer = draw_size(random), p.folded = draw_size(random), p.inner = draw_size(random);
  while (p.outer * p.folded * p.inner > kMostElements);
  p.folded_stride = p.inner == 1 ? 1 : p.inner + random.pick({0, 3});
  p.outer_stride = p.folded * p.folded_stride + random.pick({0, 5});
  p.folding = static_cast<cpu::Folding>(random.between(0, cpu::kFoldings - 1));
  const bool sums = p.folding == cpu::Folding::sum;
  p.averages = sums && random.one_in(2);
  const auto at = [&](Index o, Index f, Index i) {
    return o * p.outer_stride + f * p.folded_stride + i;
  };
  Tensor source = make_row(at(p.outer - 1, p.folded - 1, p.inner), random);
  if (random.one_in(3)) source.set(at(0, random.between(0, p.folded - 1), 0), NAN);
  Tensor result = make_row(p.outer * p.inner, random);

  const Values values = source.values();
  const Function function = sums                             ? Function::add
                            : p.folding == cpu::Folding::max ? Function::maximum
                                                             : Function::minimum;
  Values expected;
  for (Index o = 0; o < p.outer; ++o) {
    for (Index i = 0; i < p.inner; ++i) {
      double total = values[at(o, 0, i)];
      for (Index f = 1; f < p.folded; ++f)
        total = evaluate(function, total, values[at(o, f, i)], 0);
      expected.push_back(p.averages ? total / p.folded : total);
    }
  }
  const auto plan = [&](const Settings& settings) { return plan_fold(p, settings); };
  check("fold" + text_of(std::array{p.outer, p.folded, p.inner}), plan,
        {source.memory(), result.memory()}, result, expected, p.averages ? kLimit : 0, random);
}

void run_layer_norm_case(Random& random) {
  const Index width = draw_size(random), rows = random.between(1, kMostElements / width / 4 + 1);
  const Index stride = width + random.pick({0, 3});
  constexpr float kEpsilon = 1e-5f;
  const Tensor x = make_row((rows - 1) * stride + width, random);
  const Tensor weight = random.one_in(3) ? Tensor() : make_row(width, random);
  const Tensor bias = random.one_in(3) ? Tensor() : make_row(width, random);
  Tensor result = make_row(rows * width, random);

  const Values values = x.values(), gains = weight.values(), shifts = bias.values();
  Values expected;
  for (Index r = 0; r < rows; ++r) {
    const Values row(values.begin() + r * stride, values.begin() + r * stride + width);
    const Values moments = moments_of(row, 1, 1, 1, false);
    for (Index i = 0; i < width; ++i) {
      const double normal = (row[i] - moments[0]) / std::sqrt(moments[1] + kEpsilon);
      expected.push_back(normal * (weight ? gains[i] : 1) + (bias ? shifts[i] : 0));
    }
  }
  const auto plan = [&](const Settings& settings) {
    return cpu::plan_layer_norm(rows, width, stride, width, kEpsilon, settings);
  };
  check("layer norm" + text_of(std::array{rows, width}), plan,
        {x.memory(), result.memory(), weight.memory(), bias.memory()}, result, expected, kLimit,
        random);
}

void run_moments_case(Random& random) {
  const Shape shape = draw_shape(random);
  const DType dtype =
      random.pick({DType::float32, DType::float32, DType::bfloat16, DType::float16});
  const Format format = draw_format(draw_dense_format(random), false, random);
  const Tensor x = make_tensor(shape, format, random, dtype);
  MomentsProblem p{dtype, shape[0], shape[1], {shape[2], shape[3], shape[4]}, x.strides()};
  p.groups = random.pick<Index>({1, p.channels, p.channels % 2 ? 1 : p.channels / 2});
  p.per_sample = random.one_in(2);
  const Values expected = moments_of(x.values(), p.batch, p.channels, p.groups, p.per_sample);
  Tensor result = make_row(expected.size(), random);
  const auto plan = [&](const Settings& settings) { return cpu::plan_moments(p, settings)[0]; };
  check("moments " + (name_of(dtype) + text_of(shape)) + "; " + x.describe(), plan,
        {x.memory(), result.memory()}, result, expected, kLimit, random);
}

// `values` has `cells` along the axis, and `inner` elements to each.
Values resized(const Values& values, const cpu::ResizeAxis& axis, Index cells, Index inner) {
  Values result;
  for (std::size_t line = 0; line < values.size(); line += cells * inner) {
    for (Index r = 0; r < axis.results(); ++r) {
      for (Index i = 0; i < inner; ++i) {
        double& sum = result.emplace_back();
        for (Index t = axis.starts[r]; t < axis.starts[r + 1]; ++t) {
          sum += axis.taps[t].weight * values[line + axis.taps[t].offset * inner + i];
        }
      }
    }
  }
  return result;
}

// The Python tests compare the taps with torch's. This checks that the kernels apply them.
void run_resize_case(Random& random) {
  using enum cpu::Resizing;
  Shape from, to;
  do {
    from = to = draw_shape(random);
    for (int a = random.between(2, 4); a < 5; ++a) {
      to[a] = random.pick<Index>({1, from[a], 2 * from[a], random.between(1, 3 * from[a])});
    }
  } while (count_of(to) > kMostElements);
  const auto mode = random.pick({nearest, linear, cubic, average, nearest_exact});
  const bool aligns = (mode == linear || mode == cubic) && random.one_in(2);
  const Format format = draw_dense_format(random);
  const Tensor source = make_tensor(from, format, random);
  Tensor result(DType::float32, to, format, random);
  cpu::ResizeProblem problem{from[0],          from[1],          {},
                             source.strides(), result.strides(), format == Format::channels_last};
  Values expected = source.values();
  for (Index a = 4, inner = 1; a >= 2; inner *= to[a--]) {
    problem.axes[a - 2] = cpu::resize_axis(mode, from[a], to[a], 0, aligns);
    expected = resized(expected, problem.axes[a - 2], from[a], inner);
  }
  const auto plan = [&](const Settings& settings) { return plan_resize(problem, settings); };
  check("resize " + to_string(static_cast<int>(mode)) + text_of(from) + " to" + text_of(to) + "; " +
            source.describe() + "; " + result.describe(),
        plan, {source.memory(), result.memory()}, result, expected, kLimit, random);
}

void run_lookup_case(Random& random) {
  const Index width = draw_size(random), rows = random.between(1, 3);
  const Tensor table = make_row(rows * width, random);
  const Values values = table.values();
  std::vector<Index> indices(random.between(1, kMostElements / width));
  Values expected;
  for (Index& row : indices) {
    row = random.between(0, rows - 1);
    expected.insert(expected.end(), &values[row * width], &values[row * width] + width);
    row -= rows * random.between(0, 1);
  }
  Tensor result = make_row(expected.size(), random);
  const auto plan = [&](const Settings& settings) {
    return cpu::plan_lookup(rows, width, indices.size(), true, settings);
  };
  check("lookup" + text_of(std::array{rows, width}), plan,
        {table.memory(), {indices.data(), indices.size() * sizeof(Index)}, result.memory()}, result,
        expected, 0, random);
}

void run_case(unsigned seed) {
  Random random(seed);
  run_pointwise_case(seed, random, false);
  if (seed % 2 == 0) run_resize_case(random);
  if (seed % 2 == 1) run_fold_case(random);
  if (seed % 4 == 0) run_pointwise_case(seed, random, true);
  if (seed % 4 == 1) run_layer_norm_case(random);
  if (seed % 4 >= 2) run_moments_case(random);
  if (seed % 8 == 0) run_conversion_case(random);
  if (seed % 16 == 1) run_lookup_case(random);
}

}  // namespace
}  // namespace dilconv::test

int main(int argc, char** argv) {
  return dilconv::test::run_cases(argc, argv, dilconv::test::kCases, dilconv::test::run_case);
}
