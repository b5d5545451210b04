// A model as a list of steps between signals. Immutable once made, so streams share one.
//
// Frames are numbered from the start of their signal. Row t of a step reads, for each tap of each
// source, frame t * stride + tap, and writes `frames` frames from t * frames on.
#pragma once

#include <functional>
#include <vector>

#include "cpu/stream/memory.h"
#include "cpu/stream/stream_kernels.h"

namespace dilconv::cpu::stream {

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
  Memory panels;
  Index depth = 0, columns = 0;
};

// A product whose result goes `offset` elements into the step's row.
struct Part {
  std::vector<Segment> segments;
  Index matrix = 0, offset = 0;
};

// A tap's frames, from their element `offset` on. Taps are numbered through all of the sources.
struct Operand {
  Index tap = 0, offset = 0;
};

// row = function(row, operand), while the row is still in cache.
struct Instruction {
  Function function;
  Operand operand;
};

enum class Kind { input, output, product, depthwise, gather, map, accumulate, ramp, external };

using External = std::function<void(const Rows* taps, Rows result, Index rows)>;

struct Step {
  Kind kind;
  Index result = -1;  // a signal, except for an output
  Index frames = 1;
  Length rows;
  std::vector<Source> sources;
  std::vector<Instruction> instructions;

  Index port = 0;               // input, output
  std::vector<Index> shape;     // input, output: the tensor's, with -1 for time
  std::vector<Part> parts;      // product, depthwise
  std::vector<Move> moves;      // gather
  Operand first;                // map, accumulate, output
  double start = 0, slope = 0;  // ramp
  std::function<void(const Rows* taps, Rows result, Index rows)> compute;  // external
};

struct Program {
  Program(Isa isa, const Caches& caches, DType dtype)
      : kernels(stream_kernels(isa, dtype)),
        size(element_size(dtype)),
        stretch_bytes(caches.level1 / 2) {}

  // `rows` holds a row of biases and then `depth` rows of weights.
  void add_matrix(const void* rows, Index depth, Index columns);
  // `value` is null unless the signal is a constant.
  void add_signal(Index width, Index capacity, const void* value);
  // Steps come in the order that they run in, after all signals.
  void add_step(Step step);

  StreamKernels kernels;
  Index size;           // of an element, in bytes
  Index stretch_bytes;  // of results that are still in the nearest cache when the last is written
  Index inputs = 0, outputs = 0, most_taps = 0, widest_port = 0;
  bool can_throw = false;
  std::vector<Rule> rules;  // those after the inputs' own
  std::vector<Signal> signals;
  std::vector<Matrix> matrices;
  std::vector<Step> steps;
};

}  // namespace dilconv::cpu::stream
