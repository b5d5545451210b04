// A model as a list of steps between signals. Immutable once made, so streams share one.
//
// Frames are numbered from the start of their signal. Row t of a step reads, for each tap of each
// source, frame t * stride + tap, and writes `frames` frames from t * frames on.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cpu/steps/fourier.h"
#include "cpu/steps/noise.h"
#include "cpu/stream/memory.h"
#include "cpu/stream/recurrence.h"

namespace dilconv::cpu::stream {

// The rings of one stream, and the results of one call, may each take this much.
constexpr Index kMostBytes = Index{1} << 30;

// How long something would be if the input ended now: the value of a rule, plus a number. It never
// shrinks as input arrives. The first rules are the lengths of the inputs.
struct Length {
  Index rule = 0, plus = 0;
};

// scale * floor(of / divisor), or with a divisor of 0 the lesser of `of` and `other`.
struct Rule {
  Length of, other;
  Index scale = 1, divisor = 1;
};

// Two lengths that must be equal where the signal ends.
struct Join {
  Length first, second;
  std::string layer;
};

// A step's claim on a signal, copied from its source so that all of a signal's lie together.
struct Reader {
  Index step, stride, first_tap, begin;
  bool rereads_end;  // its padding comes from frames as early as `tail`
  Length tail;
};

// A constant is one frame that never advances, stored `capacity` times over.
struct Signal {
  Index width = 0, capacity = 0;
  Index writer = -1;  // a step; -1 for a constant
  std::vector<std::byte> value;
  std::vector<Reader> readers;
};

// Saved files hold the numbers of this and of Kind.
enum class Padding { none, constant, replicate, reflect };

struct Source {
  Index signal = 0, stride = 1;
  std::vector<Index> taps;  // ascending
  // With padding, frames outside [begin, end) are made up, as far as [padded_begin, padded_end).
  Padding padding = Padding::none;
  Index begin = 0, padded_begin = 0;
  Length end, padded_end;
  Index fill = 0;   // the constant to read where there is no frame
  Index reach = 0;  // how many frames before the last one a reflection can need
};

struct Matrix {
  Memory memory;
  Index depth = 0, columns = 0;

  Panels panels() const { return {memory.data(), depth, columns}; }
};

// A product whose result goes `offset` elements into the step's row. It is done `repeats` times,
// as for each frequency of a spectrum, with its segments and its result further on each time.
struct Part {
  std::vector<Segment> segments;
  Index matrix = 0, offset = 0;
  Index repeats = 1, source_step = 0, result_step = 0;
};

// A tap's frames, from their element `offset` on. Taps are numbered through all of the sources.
struct Operand {
  static constexpr Index kOwnRow = -1;

  Index tap = kOwnRow, offset = 0;
};

// row = function(operands), while the row is still in cache.
struct Instruction {
  Function function;
  Operand operands[3];
};

enum class Kind {
  input,
  output,
  product,
  depthwise,
  gather,
  map,
  accumulate,
  ramp,
  external,
  lookup,
  extreme,
  recur,
  fourier,
  noise,
};

// The frames of a recurrent step are [position][sequence][value]. It runs along time, with one
// position, or else along the positions of each frame.
struct Sequences {
  Recurrence layer;
  Index count = 1, positions = 1;
  bool along_time = true, backwards = false;
  Operand first_result, first_memory;
};

using External = std::function<void(const Rows* taps, Rows result, Index rows)>;

struct Step {
  Kind kind;
  Index result = -1;  // a signal, except for an output
  Index frames = 1;
  Length rows;
  std::vector<Source> sources;
  std::vector<Instruction> instructions;
  bool is_integer = false;  // and so refuses a value that may have been rounded

  Operand first;                // output, accumulate, lookup, extreme, recur, fourier
  Index port = 0;               // input, output
  DType dtype{};                // input, output
  std::vector<Index> shape;     // input, output: the tensor's, with -1 for time
  std::vector<Part> parts;      // product, depthwise
  std::vector<Move> moves;      // gather
  double start = 0, slope = 0;  // ramp
  Index count = 0;              // lookup: the table's rows. extreme: the values to a result
  Memory table;                 // lookup
  Index table_width = 0;
  bool wraps = false;  // lookup: a negative index counts from the end
  Extreme extreme{};
  Sequences sequences{};  // recur
  std::optional<Fourier> fourier;
  bool inverse = false;  // fourier
  Noise noise{};
  std::uint64_t seed = 0;  // noise
  External compute;
  std::string layer;
};

struct Program {
  Program(Isa isa, const Caches& caches, DType dtype)
      : kernels(stream_kernels_for(isa, dtype)),
        functions(step_kernels_for(isa, dtype)),
        size(element_size(dtype)),
        stretch_bytes(caches.level1 / 2) {}

  // `rows` holds a row of biases and then `depth` rows of weights.
  void add_matrix(const void* rows, Index depth, Index columns);
  // `value` is null unless the signal is a constant.
  void add_signal(Index width, Index capacity, const void* value);
  // Steps come in the order that they run in, after all signals.
  void add_step(Step step);

  // What a step keeps from one row to the next.
  Index carried_bytes(const Step&) const;

  // Of one output: it gives at most `spare` frames, and `rate` more for each of a chunk's.
  struct Output {
    Index step, spare;
    double rate;
  };

  const StreamKernels& kernels;
  const StepKernels& functions;
  Index size;           // of an element, in bytes
  Index stretch_bytes;  // of results that are still in the nearest cache when the last is written
  Index inputs = 0, most_taps = 0, widest_port = 0, scratch_bytes = 0;
  Index longest = 0;  // input whose lengths cannot overflow
  bool can_throw = false, has_noise = false;
  std::vector<Rule> rules;  // those after the inputs' own
  std::vector<Join> joins;
  std::vector<Signal> signals;
  std::vector<Matrix> matrices;
  std::vector<Step> steps;  // the inputs come first
  std::vector<Output> outputs;
};

// A step that runs across a frame takes so many frames together.
constexpr Index kFramesTogether = 12;

}  // namespace dilconv::cpu::stream
