#include "cpu/stream/stream.h"

#include <limits>

#include "core/validation/checks.h"
#include "cpu/runtime/subnormals.h"

namespace dilconv::cpu::stream {
namespace {

constexpr Index kUnlimited = std::numeric_limits<Index>::max();

// Most divisors here are 1, and a division costs as much as the rest of a step's bookkeeping.
Index quotient(Index value, Index divisor) {
  return divisor == 1 ? value : floor_div(value, divisor);
}

}  // namespace

Stream::Stream(std::shared_ptr<const Program> shared) : program_(std::move(shared)) {
  const Program& program = *program_;
  for (const Signal& signal : program.signals) {
    rings_.emplace_back(signal.width * program.size, signal.capacity);
    if (signal.writer < 0) set(rings_.size() - 1, signal.value.data());
  }
  now_.received.resize(program.inputs);
  now_.done.resize(program.steps.size());
  for (const Step& step : program.steps) now_.carried.emplace_back(program.carried_bytes(step));
  lengths_.resize(program.inputs + program.rules.size());
  reachable_.resize(program.signals.size(), kUnlimited);
  output_lengths_.resize(program.outputs.size());
  goals_.resize(program.steps.size());
  cells_.resize(program.widest_port);
  full_.resize(program.signals.size());
  taps_.resize(program.most_taps);
  repeated_taps_.resize(program.most_taps);
  repeats_.resize(program.most_taps);
  scratch_ = Memory(program.scratch_bytes);
  start_afresh();
  if (!program.can_throw) return;
  save(before_);
  for (std::size_t s = 0; s < rings_.size(); ++s) {
    if (program.signals[s].writer >= 0) before_.rings[s].frames.reserve(rings_[s].bytes());
  }
}

Index Stream::bytes() const {
  Index total = 0;
  for (const Ring& ring : rings_) total += ring.bytes();
  return total;
}

void Stream::set(Index index, const void* value) {
  const Signal& signal = program_->signals.at(index);
  const Index bytes = signal.width * program_->size;
  for (Index copy = 0; copy < signal.capacity; ++copy) {
    std::memcpy(rings_[index].data() + copy * bytes, value, bytes);
  }
  start_holds_ = false;
}

void Stream::save(Snapshot& snapshot) const {
  snapshot.position = now_;
  snapshot.rings.resize(rings_.size());
  for (std::size_t s = 0; s < rings_.size(); ++s) rings_[s].save(snapshot.rings[s]);
}

void Stream::restore(const Snapshot& snapshot) {
  now_ = snapshot.position;
  for (std::size_t s = 0; s < rings_.size(); ++s) rings_[s].restore(snapshot.rings[s]);
}

void Stream::reset() {
  ++signals_;
  start_holds_ && !program_->has_noise ? restore(start_) : start_afresh();
}

bool Stream::at_start() const {
  for (std::size_t i = 0; i < goals_.size(); ++i) {
    const Kind kind = program_->steps[i].kind;
    if ((kind == Kind::input || kind == Kind::output) && now_.done[i] > 0) return false;
  }
  return true;
}

// A model that pads its input once has thousands of frames of silence to work through.
void Stream::start_afresh() {
  std::ranges::fill(now_.received, 0);
  std::ranges::fill(now_.done, 0);
  for (Ring& ring : rings_) ring.restore({});
  measure(now_.received, false);
  for (std::size_t i = 0; i < goals_.size(); ++i) {
    if (program_->steps[i].kind == Kind::output) goals_[i] = 0;
  }
  start_holds_ = false;
  advance();
  save(start_);
  start_holds_ = true;
}

// How many rows a source serves, once `frames` of its signal exist. A constant has them all.
inline Index Stream::rows_allowed(const Source& source, Index frames) const {
  const bool padded = source.padding != Padding::none;
  if (frames == kUnlimited && (last_ || !padded)) return kUnlimited;
  if (last_ && frames >= reachable_[source.signal]) return kUnlimited;
  if (padded) {
    const Index end = value(source.end);
    if (last_ && frames >= end) return kUnlimited;
    frames = std::max(std::min(frames, end), source.begin);
    const Index before = source.begin - source.taps.front();
    if (before > 0 && source.padding != Padding::constant) {
      if (source.begin + (source.padding == Padding::reflect ? before : 0) >= frames) return 0;
    }
  }
  return quotient(frames - 1 - source.taps.back(), source.stride) + 1;
}

// Works out every length, and the rows that each step can reach once these chunks are in.
void Stream::measure(std::span<const Index> lengths, bool last) {
  last_ = last;
  Index next = 0;
  for (; next < program_->inputs; ++next) lengths_[next] = now_.received[next] + lengths[next];
  for (const Rule& rule : program_->rules) {
    lengths_[next++] = rule.divisor ? rule.scale * quotient(value(rule.of), rule.divisor)
                                    : std::min(value(rule.of), value(rule.other));
  }
  for (std::size_t i = 0; i < goals_.size(); ++i) {
    const Step& step = program_->steps[i];
    Index rows = value(step.rows);
    for (const Source& source : step.sources) {
      rows = std::min(rows, rows_allowed(source, reachable_[source.signal]));
    }
    goals_[i] = rows = std::max(rows, now_.done[i]);
    if (step.kind == Kind::output) {
      output_lengths_[step.port] = rows - now_.done[i];
    } else {
      reachable_[step.result] = rows * step.frames;
    }
  }
}

std::span<const Index> Stream::prepare(std::span<const Index> lengths, bool last) {
  for (Index port = 0; port < program_->inputs; ++port) {
    if (lengths[port] > program_->longest - now_.received[port]) {
      refuse("a signal of this stream may have at most ", program_->longest, " samples");
    }
  }
  if (!start_holds_ && at_start()) start_afresh();
  measure(lengths, last);
  return output_lengths_;
}

inline Index Stream::oldest_wanted(const Signal& signal, Index oldest) const {
  for (const Reader& reader : signal.readers) {
    if (last_ && now_.done[reader.step] >= goals_[reader.step]) continue;
    Index frame = now_.done[reader.step] * reader.stride + reader.first_tap;
    if (reader.rereads_end) frame = std::min(frame, value(reader.tail));
    oldest = std::min(oldest, std::max(frame, reader.begin));
  }
  return oldest;
}

// Whether any step computed a row. Until a ring is full, every step can go straight to its goal.
bool Stream::pass() {
  bool moved = false;
  full_.clear();
  for (std::size_t i = 0; i < goals_.size(); ++i) {
    const Step& step = program_->steps[i];
    Index rows = goals_[i];
    if (!full_.empty()) {
      for (const Source& source : step.sources) {
        const bool constant = reachable_[source.signal] == kUnlimited;
        const Index frames = constant ? kUnlimited : rings_[source.signal].end();
        rows = std::min(rows, rows_allowed(source, frames));
      }
    }
    rows -= now_.done[i];
    if (rows <= 0) continue;
    if (step.kind != Kind::output) {
      Ring& ring = rings_[step.result];
      const Index oldest = oldest_wanted(program_->signals[step.result], ring.end());
      ring.release(quotient(oldest, step.frames) * step.frames, rows * step.frames);
      if (rows * step.frames > ring.room()) {
        rows = ring.room() / step.frames;
        full_.push_back(step.result);
      }
    }
    compute(i, rows);
    moved |= rows > 0;
  }
  return moved;
}

bool Stream::finished() const {
  for (std::size_t i = 0; i < goals_.size(); ++i) {
    const Kind kind = program_->steps[i].kind;
    if ((kind == Kind::input || kind == Kind::output) && now_.done[i] < goals_[i]) return false;
  }
  return true;
}

void Stream::advance() {
  const SubnormalMode mode(true);
  while (true) {
    const bool moved = pass();
    if (full_.empty() || (!moved && finished())) return;
    if (!moved) grow();
  }
}

// The rings are sized for inputs that keep in step. One that runs ahead has to wait somewhere.
void Stream::grow() {
  Index total = bytes();
  for (const Index signal : full_) total += rings_[signal].bytes();
  if (total > kMostBytes) {
    refuse("a stream holds at most 1 GiB of samples that wait for another input",
           program_->can_throw ? "" : ", and has dropped the signal");
  }
  for (const Index signal : full_) rings_[signal].grow();
}

void Stream::run(std::span<const Chunk> inputs, std::span<const Chunk> outputs) {
  inputs_ = inputs;
  outputs_ = outputs;
  if (program_->can_throw) save(before_);
  try {
    advance();
  } catch (...) {
    program_->can_throw ? restore(before_) : reset();
    throw;
  }
  std::copy_n(lengths_.begin(), program_->inputs, now_.received.begin());
  if (last_) reset();
}

}  // namespace dilconv::cpu::stream
