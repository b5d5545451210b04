// Every plan for seeded random window reductions, scatters and scans, against plain loops. The
// data are small integers, infinities and NaNs, so every order of reduction gives the same result.
#include <cstring>
#include <sstream>

#include "checker.h"
#include "halves.h"

#ifdef DILCONV_TEST_CUDA
#include "cuda/window/backend.h"
#else
#include "cpu/window/backend.h"
#endif

namespace dilconv::test {
namespace {

Random generator(0);

Index between(Index least, Index most) { return generator.between(least, most); }

template <class T>
T one_of(std::initializer_list<T> choices) {
  return generator.pick(choices);
}

bool is_float(DType dtype) { return dtype <= DType::float16; }

template <class Visitor>
void with_type(DType dtype, const Visitor& visit) {
  if (dtype == DType::float32) visit(float{});
  if (dtype == DType::float64) visit(double{});
  if (dtype == DType::bfloat16) visit(BFloat16{});
  if (dtype == DType::float16) visit(Float16{});
  if (dtype == DType::int8) visit(std::int8_t{});
  if (dtype == DType::uint8) visit(std::uint8_t{});
  if (dtype == DType::int16) visit(std::int16_t{});
  if (dtype == DType::int32) visit(std::int32_t{});
  if (dtype == DType::int64) visit(std::int64_t{});
}

// Exactly as large as its elements, so that the sanitizer sees any access past them.
struct Array {
  DType dtype;
  std::vector<char> bytes;

  Array(DType type, const Values& values) : dtype(type), bytes(values.size() * element_size(type)) {
    with_type(dtype, [&]<class T>(T stored) {
      for (std::size_t i = 0; i < values.size(); ++i) {
        if constexpr (std::is_same_v<T, BFloat16>) {
          stored = to_bfloat16(static_cast<float>(values[i]));
        } else if constexpr (std::is_same_v<T, Float16>) {
          stored = to_float16(static_cast<float>(values[i]));
        } else if constexpr (std::is_integral_v<T>) {
          stored = static_cast<T>(static_cast<Index>(values[i]));
        } else {
          stored = static_cast<T>(values[i]);
        }
        std::memcpy(&bytes[i * sizeof(T)], &stored, sizeof(T));
      }
    });
  }

  Values values() const {
    Values result;
    with_type(dtype, [&]<class T>(T stored) {
      for (std::size_t at = 0; at < bytes.size(); at += sizeof(T)) {
        std::memcpy(&stored, &bytes[at], sizeof(T));
        if constexpr (std::is_arithmetic_v<T>) {
          result.push_back(static_cast<double>(stored));
        } else {
          result.push_back(to_float(stored));
        }
      }
    });
    return result;
  }

  Memory memory() { return {bytes.empty() ? nullptr : bytes.data(), bytes.size()}; }
  void poison() { std::fill(bytes.begin(), bytes.end(), 0x5a); }
};

Array random_array(DType dtype, Index size, bool signs_only, bool special) {
  Values values(size);
  for (double& value : values) {
    value = signs_only ? (between(0, 40) ? one_of({1, dtype == DType::uint8 ? 1 : -1}) : 0)
                       : between(-4, 4);
    if (special && is_float(dtype) && between(0, 30) == 0)
      value = one_of({NAN, INFINITY, -INFINITY});
  }
  return {dtype, values};
}

DType random_dtype(bool floats_only) { return static_cast<DType>(between(0, floats_only ? 3 : 8)); }

void expect_equal(const Array& actual, const Array& expected) {
  const Values got = actual.values(), wanted = expected.values();
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]))) continue;
    return fail("element " + std::to_string(i) + " is " + std::to_string(got[i]) + ", not " +
                std::to_string(wanted[i]));
  }
}

struct Output {
  Array* actual;
  Array expected;
};

template <class Problem>
void check(std::vector<Plan> (*planner)(const Problem&, const Settings&), const Problem& problem,
           const std::vector<Memory>& buffers, const std::vector<Output>& outputs, int turn,
           const std::string& what) {
  for (const Configuration& configuration : configurations(turn)) {
    if (configuration.settings.isa != Isa::generic && !configuration.settings.dot_products)
      continue;
    const std::vector<Plan> plans = planner(problem, configuration.settings);
    if (plans.empty()) fail("no plan for " + what);
    for (const Plan& plan : plans) {
      describe_case(plan.algorithm + " [" + plan.variant + "] " + what + ", " + configuration.name);
      for (const Output& output : outputs) output.actual->poison();
      execute(plan, buffers);
      for (const Output& output : outputs) expect_equal(*output.actual, output.expected);
    }
  }
}

Index size_of(const std::vector<WindowAxis>& axes, Index WindowAxis::* side) {
  Index size = 1;
  for (const WindowAxis& axis : axes) size *= axis.*side;
  return size;
}

WindowAxis plain_axis(Index size) { return WindowAxis::make(size, size, 1, 1, 1, 1, 0); }

WindowAxis random_axis(Index longest) {
  for (;;) {
    const Index input = between(1, longest);
    if (between(0, 3) == 0) return plain_axis(input);
    const Index taps = between(1, one_of<Index>({3, 5, longest})),
                stride = one_of({1, 1, 1, 2, 3, 6});
    const Index dilation = one_of({1, 1, 2, 3, 4}), base = one_of({1, 1, 1, 2, 3, 6});
    const Index span = (taps - 1) * dilation + 1, before = between(-2, span);
    const Index room = before + (input - 1) * base + 1 + between(-2, span) - span;
    if (room < 0) continue;
    return WindowAxis::make(input, room / stride + 1, taps, stride, dilation, base, before);
  }
}

std::vector<WindowAxis> random_axes() {
  for (;;) {
    std::vector<WindowAxis> axes(between(1, 4));
    const Index longest = std::array{400, 70, 20, 9}[axes.size() - 1];
    for (WindowAxis& axis : axes) axis = random_axis(longest);
    const Index outputs = size_of(axes, &WindowAxis::output);
    if (outputs < 3000 && outputs * size_of(axes, &WindowAxis::taps) < 100000) return axes;
  }
}

// Entries, space and perhaps channels, with the windows of ordinary pools or of their gradients.
std::vector<WindowAxis> pool_axes() {
  for (;;) {
    std::vector<WindowAxis> axes{plain_axis(between(1, 9))};
    const Index rank = between(1, 3), longest = std::array{700, 40, 9}[rank - 1];
    const bool whole = between(0, 4) == 0, gradient = between(0, 3) == 0;
    for (Index a = 0; a < rank; ++a) {
      const Index input = between(1, longest), taps = between(1, std::min<Index>(input, 7));
      const Index stride = between(1, 4), pad = between(0, taps / 2);
      const Index output = ceil_div(input + 2 * pad - taps, stride) + 1;
      const WindowAxis axis = whole ? WindowAxis::make(input, 1, input, stride, 1, 1, 0)
                                    : WindowAxis::make(input, output, taps, stride, 1, 1, pad);
      axes.push_back(gradient ? axis.transposed() : axis);
    }
    if (between(0, 1)) axes.push_back(plain_axis(between(4, one_of({20, 140}))));
    const Index outputs = size_of(axes, &WindowAxis::output);
    if (outputs < 5000 && outputs * size_of(axes, &WindowAxis::taps) < 50000) return axes;
  }
}

std::string describe(const std::vector<WindowAxis>& axes) {
  std::ostringstream text;
  for (const WindowAxis& a : axes) {
    text << " [" << a.input << ">" << a.output << " k" << a.taps << " s" << a.stride << " d"
         << a.dilation << " b" << a.base << " p" << a.pad << "]";
  }
  return text.str();
}

// The offsets of the real elements in an output's window, in row-major order.
std::vector<Index> window_of(const std::vector<WindowAxis>& axes, Index output) {
  std::vector<Index> offsets{0};
  Index pitch = size_of(axes, &WindowAxis::output);
  for (const WindowAxis& axis : axes) {
    pitch /= axis.output;
    std::vector<Index> longer;
    for (const Index offset : offsets) {
      for (Index t = 0; t < axis.taps; ++t) {
        const Index q = output / pitch % axis.output * axis.stride + t * axis.dilation - axis.pad;
        if (q < 0 || q % axis.base != 0 || q / axis.base >= axis.input) continue;
        longer.push_back(offset * axis.input + q / axis.base);
      }
    }
    offsets = longer;
  }
  return offsets;
}

double divisor_of(const WindowProblem& problem, Index offset, Index WindowAxis::* side) {
  double divisor = problem.divisor;
  for (std::size_t a = problem.axes.size(); a-- > 0; offset /= problem.axes[a].*side) {
    const Tally& tally = problem.tallies[a];
    int count = 0;
    for (Index t = 0; t < tally.taps; ++t) {
      const Index q =
          tally.origin + offset % (problem.axes[a].*side) * tally.stride + t * tally.dilation;
      count += q >= 0 && q < tally.limit;
    }
    divisor *= std::max(count, 1);
  }
  return divisor;
}

WindowProblem random_window_problem(bool pool) {
  WindowProblem problem;
  problem.dtype = between(0, 2) >= (pool ? 2 : 1) ? random_dtype(pool) : DType::float32;
  problem.reducer = static_cast<Reducer>(between(0, is_float(problem.dtype) ? 3 : 5));
  if (pool) problem.reducer = one_of({Reducer::sum, Reducer::max});
  problem.axes = pool && between(0, 3) ? pool_axes() : random_axes();
  if ((problem.reducer == Reducer::max || problem.reducer == Reducer::min) && between(0, 2)) {
    problem.with_indices = true;
    auto first = problem.axes.begin(), end = problem.axes.end();
    if (end[-1].is_identity() && between(0, 1)) problem.indexing.channels = (--end)->input;
    if (first != end && first->is_identity()) ++first;
    problem.indexing.cells = size_of({first, end}, &WindowAxis::input);
  }
  if (problem.reducer == Reducer::sum && is_float(problem.dtype) && between(0, 2)) {
    // Counts of 0 to 2 keep every quotient exact.
    problem.divide = one_of({Divide::operand, Divide::result});
    problem.divisor = one_of({1, -2});
    problem.tallies.resize(problem.axes.size());
    for (Index left = between(0, 3); left > 0; --left) {
      problem.tallies[between(0, problem.axes.size() - 1)] = {between(-4, 0), between(0, 2),
                                                              between(1, 3), 2, between(1, 30)};
    }
  }
  return problem;
}

void test_window(int turn) {
  const WindowProblem problem = random_window_problem(turn % 7 >= 5);
  const Reducer reducer = problem.reducer;
  const bool extreme = reducer == Reducer::max || reducer == Reducer::min;
  Array operand = random_array(problem.dtype, size_of(problem.axes, &WindowAxis::input),
                               reducer == Reducer::prod, between(0, 1));
  const bool has_init = (extreme && !is_float(problem.dtype)) || between(0, 1);
  Array init = random_array(problem.dtype, has_init, false, true);
  const double identities[] = {0, 1, -INFINITY, INFINITY, -1, 0};
  const double start = has_init ? init.values()[0] : identities[static_cast<int>(reducer)];

  const Values inputs = operand.values();
  Values results, positions;
  for (Index o = 0; o < size_of(problem.axes, &WindowAxis::output); ++o) {
    double total = reducer == Reducer::sum ? 0 : start;
    Index position = -1;
    for (const Index at : window_of(problem.axes, o)) {
      double x = inputs[at];
      if (problem.divide == Divide::operand) x /= divisor_of(problem, at, &WindowAxis::input);
      if (reducer == Reducer::sum) total += x;
      if (reducer == Reducer::prod) total *= x;
      if (reducer == Reducer::all) total = Index(total) & Index(x);
      if (reducer == Reducer::any) total = Index(total) | Index(x);
      const bool better = reducer == Reducer::max ? x > total : x < total;
      if (extreme && (better || std::isnan(x) || (x == total && position < 0))) {
        total = x;
        position = at / problem.indexing.channels % problem.indexing.cells;
      }
    }
    if (problem.divide == Divide::result) total /= divisor_of(problem, o, &WindowAxis::output);
    results.push_back(reducer == Reducer::sum ? total + start : total);
    if (problem.with_indices) positions.push_back(position);
  }
  Array result(problem.dtype, results), indices(DType::int64, positions);
  check(backend::plan_window, problem,
        {operand.memory(), result.memory(), init.memory(), indices.memory()},
        {{&result, result}, {&indices, indices}}, turn,
        "reducer " + std::to_string(int(reducer)) + " dtype " + std::to_string(int(problem.dtype)) +
            describe(problem.axes));
}

void test_scatter(int turn) {
  const ScatterProblem problem{between(0, 1) ? random_dtype(true) : DType::float32, between(1, 2),
                               one_of<Index>({1, 3, between(4, 40)}), random_axes()};
  const Index inputs = size_of(problem.axes, &WindowAxis::input);
  const Index outputs = size_of(problem.axes, &WindowAxis::output);
  Array values =
      random_array(problem.dtype, problem.batch * outputs * problem.channels, false, true);
  const Values terms = values.values();
  Values positions, sums(problem.batch * inputs * problem.channels);
  for (Index o = 0; o < problem.batch * outputs; ++o) {
    const std::vector<Index> window = window_of(problem.axes, o % outputs);
    for (Index c = 0; c < problem.channels; ++c) {
      if (window.empty() || between(0, 9) == 0) {
        positions.push_back(one_of<double>({-1, -1e18, 1e18, static_cast<double>(inputs)}));
        continue;
      }
      const Index cell = window[between(0, window.size() - 1)];
      sums[(o / outputs * inputs + cell) * problem.channels + c] += terms[positions.size()];
      positions.push_back(cell);
    }
  }
  Array indices(DType::int64, positions), result(problem.dtype, sums);
  check(backend::plan_scatter, problem, {values.memory(), indices.memory(), result.memory()},
        {{&result, result}}, turn, "scatter" + describe(problem.axes));
}

void test_scan(int turn) {
  ScanProblem problem;
  problem.scan = one_of({Scan::sum, Scan::prod, Scan::recurrence});
  const bool recurs = problem.scan == Scan::recurrence;
  problem.dtype = random_dtype(recurs);
  problem.inner = one_of<Index>({1, 1, between(2, 40), between(2, 1100)});
  problem.length = between(1, one_of<Index>({5, 5000 / problem.inner}));
  problem.outer = between(1, 1 + 6000 / (problem.length * problem.inner));
  problem.exclusive = !recurs && between(0, 1);
  problem.reverse = between(0, 1);
  const Index size = problem.outer * problem.length * problem.inner;
  Array operand = random_array(problem.dtype, size, problem.scan == Scan::prod, false);
  Array factors = random_array(problem.dtype, recurs ? size : 0, true, false);

  const Values terms = operand.values(), scales = factors.values();
  Values totals(size);
  for (Index line = 0; line < problem.outer * problem.inner; ++line) {
    double total = problem.scan == Scan::prod;
    for (Index i = 0; i < problem.length; ++i) {
      const Index row = problem.reverse ? problem.length - 1 - i : i;
      const Index at =
          (line / problem.inner * problem.length + row) * problem.inner + line % problem.inner;
      const double before = recurs ? total * scales[at] : total;
      total = problem.scan == Scan::prod ? before * terms[at] : before + terms[at];
      totals[at] = problem.exclusive ? before : total;
    }
  }
  Array result(problem.dtype, totals);
  check(backend::plan_scan, problem, {operand.memory(), result.memory(), factors.memory()},
        {{&result, result}}, turn, "scan of length " + std::to_string(problem.length));
}

void run_case(unsigned seed) {
  generator = Random(seed);
  (seed % 7 == 0 ? test_scatter : seed % 7 == 1 ? test_scan : test_window)(seed);
}

}  // namespace
}  // namespace dilconv::test

int main(int argc, char** argv) {
  return dilconv::test::run_cases(argc, argv, 700, dilconv::test::run_case);
}
