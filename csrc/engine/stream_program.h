// Reads a stream's program from words. docs/stream-format.md describes them.
#pragma once

#include "cpu/stream/program.h"
#include "engine/words.h"

namespace dilconv::engine {

// These bound the time and memory that any program can take. dilconv/_stream refuses a model that
// would pass them, and names the layer.
struct StreamLimits {
  static constexpr Index kRate = 1 << 16;    // frames of a signal to a sample of the input
  static constexpr Index kValues = 1 << 24;  // in a row, and in a signal for a sample of the input
  static constexpr Index kDelay = 1 << 26;   // frames that a tap, a crop or padding reaches over
  static constexpr Index kBytes = 1 << 29;   // of all rings, and of any one signal's padding
};

// Nothing that it returns can read or write out of bounds. Throws ArgumentError.
std::shared_ptr<const cpu::stream::Program> read_stream_program(
    Words&, Isa, const Caches&, std::span<const cpu::stream::External>);

}  // namespace dilconv::engine
