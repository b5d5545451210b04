// A model that takes its input a chunk at a time, made from words. It needs no torch or Python.
//
// A StreamModel is immutable, and any number of threads may each run a StreamContext of it.
// docs/stream-format.md describes the words. What is refused throws ArgumentError, and changes
// nothing.
#pragma once

#include "cpu/stream/stream.h"
#include "engine/words.h"

namespace dilconv::engine {

struct StreamPort {
  std::string name;
  DType dtype;
  std::vector<Index> shape;  // with -1 for time. An input without that is a *setting*, like a knob
};

// Contiguous.
struct StreamTensor {
  void* data;
  DType dtype;
  std::span<const Index> shape;
};

struct StreamModel {
  // Checks every size, offset and step, and keeps no reference to the words. `externals` compute
  // the steps that have no kernel, which a saved stream never has.
  StreamModel(Words&, Isa, const Caches&, std::span<const cpu::stream::External> externals = {});

  std::vector<StreamPort> inputs, outputs;
  Index latency;
  Index receptive_field;  // -1: infinite
  Index shortest;         // that a signal may be
  std::string notes;      // for Python: how results nest, and what `explain` says

  std::shared_ptr<const cpu::stream::Program> program;
  // Null without settings. It takes one frame of each, and gives one for each of `derived`, which
  // are constants of `program`.
  std::shared_ptr<const cpu::stream::Program> derivation;
  std::vector<Index> derived;
};

// One signal on its way through a model, for one thread at a time. A copy is an independent stream
// at the same point.
class StreamContext {
 public:
  // While no chunk is longer than `longest_chunk`, and the inputs keep in step, `run`, `flush` and
  // `reset` neither allocate, lock nor call the system, unless they throw.
  StreamContext(std::shared_ptr<const StreamModel>, Index longest_chunk);

  // One tensor for each of the model's inputs. The results last until the next call.
  std::span<const StreamTensor> run(std::span<const StreamTensor> inputs);
  // What remains if the signal ends here. The next chunk starts a new signal.
  std::span<const StreamTensor> flush();
  void reset() { stream.reset(); }

  // The parts of those calls, for a caller that has its own memory for results.
  // Takes up the values of the settings, which are contiguous. Returns whether any is new.
  bool follow(std::span<const void* const> settings);
  // Throws unless the signal can end here. False if it is empty, and so gives nothing.
  bool check_end();

  const std::shared_ptr<const StreamModel> model;
  cpu::stream::Stream stream;

 private:
  using Bytes = std::vector<std::byte>;

  void derive(const std::vector<Bytes>& settings);
  void make_room(std::size_t output, Index frames);
  std::span<const StreamTensor> compute(bool last);
  std::span<const StreamTensor> results();

  std::optional<cpu::stream::Stream> derivation_;
  // The settings in force, those before them, and the frames that follow from them.
  std::vector<Bytes> settings_, earlier_settings_, derived_;
  bool has_settings_ = false;

  std::vector<cpu::stream::Memory> memory_;  // by output
  std::vector<std::vector<Index>> shapes_;
  std::vector<StreamTensor> results_;
  // Room to unpack a call in.
  std::vector<const void*> given_settings_;
  std::vector<Index> lengths_, ones_;
  std::vector<cpu::stream::Chunk> chunks_, targets_, setting_chunks_, derived_chunks_;
};

}  // namespace dilconv::engine
