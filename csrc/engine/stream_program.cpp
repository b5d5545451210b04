#include "engine/stream_program.h"

namespace dilconv::engine {
namespace {

namespace stream = cpu::stream;
using stream::Kind;
using stream::Length;
using stream::Operand;
using Limits = StreamLimits;

constexpr Index kMostRank = 16;

void require(bool holds, const char* what) {
  if (!holds) Words::damaged(what);
}

// A length is at most `most` + `rate` times the longest input's, and at least `least`.
struct Bound {
  double rate, least, most;
};

class Reader {
 public:
  Reader(Words& words, stream::Program& program, std::span<const stream::External> externals)
      : words_(words), program_(program), externals_(externals) {}

  void read() {
    program_.inputs = words_.number(1, words_.left(), "the number of inputs");
    bounds_.assign(program_.inputs, {1, 0, 0});
    program_.rules = words_.list([&] { return rule(); });
    program_.joins = words_.list([&] { return stream::Join{length(), length(), words_.text()}; });
    repeat([&] { matrix(); });
    repeat([&] { signal(); });
    repeat([&] { step(); });
    require(std::ssize(program_.steps) > program_.inputs && !program_.outputs.empty(),
            "it lacks an input or an output");
    for (const stream::Signal& each : program_.signals) {
      require(each.writer >= 0 || !each.value.empty(), "nothing writes a signal");
    }
    spend(program_.scratch_bytes + program_.widest_port * sizeof(Index));
    program_.longest = static_cast<Index>(0x1p60 / fastest_);
  }

 private:
  template <class Read>
  void repeat(const Read& read) {
    for (Index count = words_.number(0, words_.left(), "a count"); count > 0; --count) read();
  }
  template <class Enum>
  Enum choice(Enum last, const char* what) {
    return static_cast<Enum>(words_.number(0, static_cast<Index>(last), what));
  }
  bool flag() { return words_.number(0, 1, "a flag"); }
  Index width() { return words_.number(1, Limits::kValues, "a width"); }
  Index frames() { return words_.number(-Limits::kDelay, Limits::kDelay, "a number of frames"); }
  const void* values(Index count) { return words_.take(count * program_.size).data(); }
  void spend(Index bytes) {
    require((bytes_ += bytes) <= Limits::kBytes, "its state is too large");
  }

  Length length() { return {words_.index(bounds_.size(), "a length's rule"), frames()}; }
  Bound bound(Length of) const {
    const auto [rate, least, most] = bounds_[of.rule];
    return {rate, least + of.plus, most + of.plus};
  }
  // What would overflow first is the fastest.
  void note_rate(double rate) {
    require(rate <= 2.0 * Limits::kRate * Limits::kRate, "a signal grows too fast");
    fastest_ = std::max(fastest_, rate);
  }

  stream::Rule rule() {
    const stream::Rule rule{length(), length(), words_.number(1, Limits::kDelay, "a scale"),
                            words_.number(0, Limits::kDelay, "a divisor")};
    const Bound of = bound(rule.of), other = bound(rule.other);
    Bound result =
        of.rate < other.rate || (of.rate == other.rate && of.most < other.most) ? of : other;
    result.least = std::min(of.least, other.least);
    if (rule.divisor) {
      const double factor = static_cast<double>(rule.scale) / rule.divisor;
      result = {of.rate * factor, of.least * factor - rule.scale, of.most * factor};
    }
    require(result.least > -0x1p32 && result.most < 0x1p32, "a length is too large");
    note_rate(result.rate);
    bounds_.push_back(result);
    return rule;
  }

  void matrix() {
    const Index depth = words_.number(0, Limits::kValues, "a depth"), columns = width();
    program_.add_matrix(values((depth + 1) * columns), depth, columns);
  }

  void signal() {
    const Index size = width(), capacity = words_.number(0, Limits::kBytes, "a capacity");
    program_.add_signal(size, capacity, capacity ? nullptr : values(size));
    spend(size * program_.signals.back().capacity * program_.size);
  }

  const stream::Signal& signal_at(Index& index) {
    return program_.signals[index = words_.index(program_.signals.size(), "a signal's number")];
  }

  stream::Source source(const Bound& rows) {
    stream::Source source;
    const stream::Signal& signal = signal_at(source.signal);
    require(signal.writer >= 0 || !signal.value.empty(), "a signal is read before it is written");
    source.stride = words_.number(1, Limits::kValues, "a stride");
    note_rate(rows.rate * source.stride);
    source.taps = words_.numbers(-Limits::kDelay, Limits::kDelay, "a tap");
    require(!source.taps.empty() && std::ranges::is_sorted(source.taps), "taps are out of order");
    source.padding = choice(stream::Padding::reflect, "a padding");
    source.begin = words_.number(0, Limits::kDelay, "a signal's beginning");
    source.padded_begin = frames();
    source.end = length();
    source.padded_end = length();
    const stream::Signal& fill = signal_at(source.fill);
    require(!fill.value.empty() && fill.width >= signal.width, "a fill does not suit its signal");
    source.reach = words_.number(0, Limits::kDelay, "a reach");
    tap_widths_.insert(tap_widths_.end(), source.taps.size(), signal.width);
    return source;
  }

  Index tap() { return words_.index(tap_widths_.size(), "a tap's number"); }
  // Of `count` elements.
  Operand operand(Index count, bool may_be_own = false) {
    const Index number = words_.number(may_be_own ? Operand::kOwnRow : 0,
                                       std::ssize(tap_widths_) - 1, "a tap's number");
    return {number, words_.number(0, number < 0 ? 0 : tap_widths_[number] - count, "an offset")};
  }

  const stream::Matrix& matrix_at(Index& index) {
    return program_.matrices[index = words_.index(program_.matrices.size(), "a matrix's number")];
  }

  stream::Part part(Kind kind, Index row) {
    stream::Part part;
    const stream::Matrix& matrix = matrix_at(part.matrix);
    part.repeats = words_.number(1, row / matrix.columns, "a number of repeats");
    part.source_step = words_.number(0, Limits::kValues, "a part's step");
    part.result_step = words_.number(0, Limits::kValues, "a part's step");
    const Index more = part.repeats - 1;
    part.offset = words_.number(0, row - matrix.columns - more * part.result_step, "an offset");
    Index depth = 0;
    part.segments = words_.list([&] {
      const Index deep = words_.number(1, kind == Kind::product ? matrix.depth : 1, "a depth");
      const Index read = kind == Kind::product ? deep : matrix.columns;
      const Operand from = operand(read + more * part.source_step);
      depth += deep;
      return stream::Segment{from.tap, from.offset, deep};
    });
    require(depth == matrix.depth, "a product has another depth than its weights");
    return part;
  }

  stream::Move move(Index row) {
    const Index number = tap(), size = tap_widths_[number];
    const stream::Move move{number, words_.index(size, "a place"), words_.index(row, "a place"),
                            words_.number(1, row, "a count"), words_.number(-size, size, "a step")};
    require(move.to + move.count <= row &&
                Range{0, size}.contains(move.from + (move.count - 1) * move.step),
            "a copy leaves its frame");
    return move;
  }

  // Returns the width of its frames.
  Index port(stream::Step& step) {
    step.dtype = choice(DType::boolean, "a dtype");
    step.shape = words_.numbers(-1, Limits::kValues, "a size");
    double size = -1;
    for (const Index each : step.shape) size *= each;
    require(std::ssize(step.shape) <= kMostRank && std::ranges::count(step.shape, -1) == 1 &&
                size >= 1 && size <= Limits::kValues,
            "an input or output has no valid shape");
    return static_cast<Index>(size);
  }

  void sequences(stream::Step& step, Index row) {
    auto& [layer, count, positions, along_time, backwards, first_result, first_memory] =
        step.sequences;
    Index index;
    layer.cell = choice(stream::Cell::lstm, "a cell");
    layer.weights = matrix_at(index).panels();
    if (flag()) layer.projection = matrix_at(index).panels();
    const Index hidden = layer.hidden();
    const bool projects = layer.cell == stream::Cell::lstm && layer.projection.depth == hidden &&
                          layer.projection.columns == layer.width();
    require(hidden > 0 && hidden * gate_count(layer.cell) == layer.weights.columns &&
                (layer.projection.data ? projects : layer.width() == hidden),
            "a recurrent layer's weights do not match");
    along_time = flag();
    backwards = flag();
    count = words_.number(1, row / layer.width(), "a number of sequences");
    positions = row / layer.width() / count;
    require(positions * count * layer.width() == row && (positions == 1 || !along_time),
            "a recurrent layer does not fill its frame");
    step.first = operand(positions * count * layer.weights.columns);
    first_result = operand(count * layer.width());
    first_memory = operand(count * hidden);
  }

  void lookup(stream::Step& step, Index row) {
    step.count = width();
    step.table_width = words_.number(1, row, "a table's width");
    step.wraps = flag();
    step.first = operand(row / step.table_width);
    const Index count = step.count * step.table_width;
    const void* const table = values(count);
    step.table = stream::Memory(count * program_.size);
    std::memcpy(step.table.data(), table, count * program_.size);
  }

  void fourier(stream::Step& step, Index row) {
    const Index size = words_.word();
    require(cpu::Fourier::takes(size), "a Fourier transform has no valid size");
    spend(2 * size * sizeof(double));
    const Index spectrum = 2 * step.fourier.emplace(size).bins();
    step.inverse = flag();
    step.first = operand(step.inverse ? row / size * spectrum : row / spectrum * size);
  }

  // What only steps of this kind have. A row has `row` elements.
  void particulars(stream::Step& step, Index row) {
    switch (step.kind) {
      case Kind::input:
        step.port = program_.steps.size();
        return require(port(step) == row && step.frames == 1 && step.sources.empty() &&
                           step.rows.rule == step.port && step.rows.plus == 0,
                       "an input does not match its signal");
      case Kind::output:
        return;
      case Kind::product:
      case Kind::depthwise:
        step.parts = words_.list([&] { return part(step.kind, row); });
        return;
      case Kind::gather:
        step.moves = words_.list([&] { return move(row); });
        return;
      case Kind::map:
        return;
      case Kind::accumulate:
        step.first = operand(row);
        return require(step.frames == 1, "a running sum has several frames to a row");
      case Kind::ramp:
        step.start = words_.real();
        step.slope = words_.real();
        return require(row == 1, "a count has several values to a row");
      case Kind::external:
        step.compute = externals_[words_.index(externals_.size(), "an outside step's number")];
        return;
      case Kind::lookup:
        return lookup(step, row);
      case Kind::extreme:
        step.extreme = choice(stream::Extreme::argmin, "an extreme");
        step.count = width();
        step.first = operand(step.count * row);
        return;
      case Kind::recur:
        return sequences(step, row);
      case Kind::fourier:
        return fourier(step, row);
      case Kind::noise:
        step.noise = {choice(cpu::Distribution::uniform, "a distribution"), words_.real(),
                      words_.real()};
        step.seed = words_.word();
        return;
    }
  }

  void step() {
    stream::Step step;
    step.kind = choice(Kind::noise, "a step's kind");
    const Index index = program_.steps.size();
    require((step.kind == Kind::input) == (index < program_.inputs), "an input is out of place");
    step.layer = words_.text();
    step.rows = length();
    const Bound rows = bound(step.rows);
    tap_widths_.clear();
    step.sources = words_.list([&] { return source(rows); });
    Index row;
    if (step.kind == Kind::output) {
      row = port(step);
      step.first = operand(row);
      step.port = program_.outputs.size();
      const Index spare = words_.number(0, Limits::kBytes / row / program_.size, "a delay");
      program_.outputs.push_back({index, spare, rows.rate});
    } else {
      const stream::Signal& result = signal_at(step.result);
      step.frames = words_.number(1, Limits::kValues / result.width, "the frames in a row");
      require(result.writer < 0 && result.value.empty() && result.capacity % step.frames == 0,
              "a step's result is not its own");
      row = step.frames * result.width;
      particulars(step, row);
      step.instructions = words_.list([&] {
        stream::Instruction each{static_cast<Function>(words_.index(kFunctions, "a function")), {}};
        for (int i = 0; i < operand_count(each.function); ++i)
          each.operands[i] = operand(row, true);
        return each;
      });
      step.is_integer = flag();
      spend(program_.carried_bytes(step));
    }
    note_rate(rows.rate * step.frames);
    require(rows.rate * row <= Limits::kValues && rows.most * row * program_.size <= Limits::kBytes,
            "a signal is too large");
    program_.add_step(std::move(step));
  }

  Words& words_;
  stream::Program& program_;
  std::span<const stream::External> externals_;
  std::vector<Bound> bounds_;      // by rule
  std::vector<Index> tap_widths_;  // of the step being read
  Index bytes_ = 0;
  double fastest_ = 1;
};

}  // namespace

std::shared_ptr<const stream::Program> read_stream_program(
    Words& words, Isa isa, const Caches& caches, std::span<const stream::External> externals) {
  const auto dtype = static_cast<DType>(words.number(0, 1, "a stream's dtype"));
  const auto program = std::make_shared<stream::Program>(isa, caches, dtype);
  Reader(words, *program, externals).read();
  return program;
}

}  // namespace dilconv::engine
