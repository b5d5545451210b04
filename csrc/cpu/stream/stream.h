// A program at some point of a signal.
//
// Each step in turn computes the rows that its sources allow and that its ring has room for. A
// chunk that fits the rings takes one pass over the list, and a longer one takes several.
#pragma once

#include <memory>
#include <span>

#include "cpu/stream/program.h"
#include "cpu/stream/ring.h"

namespace dilconv::cpu::stream {

// A tensor of an input or output step's shape.
struct Chunk {
  void* data = nullptr;
  Index length = 0;
  std::span<const Index> strides;  // none: contiguous
};

// For one thread at a time. A copy is an independent stream at the same point.
class Stream {
 public:
  explicit Stream(std::shared_ptr<const Program> program);

  // The length of each output, if chunks of these lengths come next. `last` ends the signal.
  std::span<const Index> prepare(std::span<const Index> lengths, bool last);
  // Takes the chunks that it was just prepared for. After the last it starts another signal. If a
  // step throws, the stream stays as it was.
  void run(std::span<const Chunk> inputs, std::span<const Chunk> outputs);
  void reset();
  // Gives a constant a new frame.
  void set(Index signal, const void* value);

  const Program& program() const { return *program_; }
  std::span<const Index> received() const { return now_.received; }
  Index bytes() const;
  // As it was last prepared.
  Index value(Length length) const { return lengths_[length.rule] + length.plus; }

 private:
  struct Position {
    std::vector<Index> received;  // frames, by input
    std::vector<Index> done;      // rows, by step
    std::vector<Memory> carried;  // by step
  };
  // How often a constant's frame is stored.
  struct Repeats {
    Index width = 0, copies = 0;
  };
  struct Snapshot {
    Position position;
    std::vector<Ring::Contents> rings;
  };

  // stream.cpp: what to compute.
  void save(Snapshot& snapshot) const;
  void restore(const Snapshot& snapshot);
  bool at_start() const;
  void start_afresh();
  void measure(std::span<const Index> lengths, bool last);
  Index rows_allowed(const Source& source, Index frames) const;
  Index oldest_wanted(const Signal& signal, Index end) const;
  bool pass();
  bool finished() const;
  void advance();
  void grow();

  // compute.cpp: computing it.
  void compute(Index step, Index rows);
  Index locate_taps(const Step& step, Index row, Index rows);
  Rows locate_padded(const Source& source, Index frame, Index& rows);
  Rows operand(Operand operand) const {
    return program_->kernels.shifted(taps_[operand.tap], operand.offset);
  }
  void transfer(const Step& step, Index row, Rows frames, Index rows);
  void run_kernel(Index step, Index row, Rows result, Index rows);
  void multiply(const Step& step, Rows result, Index rows);
  void apply(const Step& step, Rows result, Index rows);

  // sequences.cpp: the steps that go a frame at a time.
  void look_up(const Step& step, Rows result, Index rows);
  void recur_along_time(Index step, Index row, Rows result, Index rows);
  void recur_across(const Step& step, Rows result, Index rows);
  void transform(const Step& step, Rows result, Index rows);
  void draw(const Step& step, Index row, Rows result, Index rows);

  std::shared_ptr<const Program> program_;
  std::vector<Ring> rings_;
  Position now_;
  Snapshot start_;             // all that padding settles before any input comes
  bool start_holds_ = false;   // until a constant changes
  std::uint64_t signals_ = 0;  // that have ended. Each has its own noise
  Snapshot before_;            // to undo a call that throws

  // Of the current call.
  bool last_ = false;
  std::span<const Chunk> inputs_, outputs_;
  std::vector<Index> lengths_, reachable_, output_lengths_, goals_, cells_;
  std::vector<Index> full_;  // the signals whose writers had to stop
  std::vector<Rows> taps_, repeated_taps_;
  Memory scratch_;
  std::vector<Repeats> repeats_;  // by tap
};

}  // namespace dilconv::cpu::stream
