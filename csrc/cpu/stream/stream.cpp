#include "cpu/stream/stream.h"

#include <limits>
#include <stdexcept>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace dilconv::cpu::stream {
namespace {

constexpr Index kUnlimited = std::numeric_limits<Index>::max();

// Takes subnormals as zero on this thread while it lives: a signal that fades out is full of them.
class SubnormalsFlushed {
#if defined(__x86_64__)
  static constexpr unsigned kBits = 0x8040;
  static unsigned control() { return _mm_getcsr(); }
  static void set_control(unsigned bits) { _mm_setcsr(bits); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kBits = 1 << 24;
  static std::uint64_t control() {
    std::uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_control(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
  static constexpr unsigned kBits = 0;
  static unsigned control() { return 0; }
  static void set_control(unsigned) {}
#endif
  const decltype(kBits) before_ = control();

 public:
  SubnormalsFlushed() { set_control(before_ | kBits); }
  ~SubnormalsFlushed() { set_control(before_); }
};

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
  for (const Step& step : program.steps) {
    now_.sums.emplace_back(step.kind == Kind::accumulate ? program.signals[step.result].width : 0);
  }
  lengths_.resize(program.inputs + program.rules.size());
  reachable_.resize(program.signals.size());
  output_lengths_.resize(program.outputs);
  goals_.resize(program.steps.size());
  chunk_lengths_.resize(program.inputs);
  cells_.resize(program.widest_port);
  full_.resize(program.signals.size());
  taps_.resize(program.most_taps);
  copies_.resize(program.most_taps);
  start_afresh();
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
  start_ = nullptr;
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

void Stream::reset() { start_ ? restore(*start_) : start_afresh(); }

// A model that pads its input once has thousands of frames of silence to work through.
void Stream::start_afresh() {
  for (auto* counts : {&now_.received, &now_.done, &chunk_lengths_}) std::ranges::fill(*counts, 0);
  for (auto& sums : now_.sums) std::ranges::fill(sums, 0);
  for (Ring& ring : rings_) ring.restore({});
  measure(chunk_lengths_, false);
  for (std::size_t i = 0; i < goals_.size(); ++i) {
    if (program_->steps[i].kind == Kind::output) goals_[i] = 0;
  }
  advance();
  auto start = std::make_shared<Snapshot>();
  save(*start);
  start_ = std::move(start);
}

// Works out every length, and from them the rows that each step may reach.
void Stream::measure(std::span<const Index> lengths, bool last) {
  last_ = last;
  Index next = 0;
  for (; next < program_->inputs; ++next) lengths_[next] = now_.received[next] + lengths[next];
  for (const Rule& rule : program_->rules) {
    lengths_[next++] = rule.divisor ? rule.scale * quotient(value(rule.of), rule.divisor)
                                    : std::min(value(rule.of), value(rule.other));
  }
  for (std::size_t i = 0; i < goals_.size(); ++i) {
    goals_[i] = std::max<Index>(value(program_->steps[i].rows), 0);
  }
}

// How many rows a source serves, once `frames` of its signal exist.
Index Stream::rows_allowed(const Source& source, Index frames) const {
  const Index writer = program_->signals[source.signal].writer;
  const bool padded = source.padding != Padding::none;
  if (writer < 0) {
    frames = kUnlimited;
    if (last_ || !padded) return kUnlimited;
  } else if (last_ && frames >= goals_[writer] * program_->steps[writer].frames) {
    return kUnlimited;
  }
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

std::span<const Index> Stream::settled(std::span<const Index> lengths, bool last) {
  measure(lengths, last);
  for (std::size_t i = 0; i < goals_.size(); ++i) {
    const Step& step = program_->steps[i];
    Index rows = goals_[i];
    for (const Source& source : step.sources) {
      rows = std::min(rows, rows_allowed(source, reachable_[source.signal]));
    }
    rows = std::max(rows, now_.done[i]);
    if (step.kind == Kind::output) {
      output_lengths_[step.port] = rows - now_.done[i];
    } else {
      reachable_[step.result] = rows * step.frames;
    }
  }
  return output_lengths_;
}

Index Stream::oldest_wanted(const Signal& signal, Index oldest) const {
  for (const auto& [step, index] : signal.readers) {
    if (last_ && now_.done[step] >= goals_[step]) continue;
    const Source& source = program_->steps[step].sources[index];
    Index frame = now_.done[step] * source.stride + source.taps.front();
    if (source.padding == Padding::replicate || source.padding == Padding::reflect) {
      frame = std::min(frame, value(source.end) - 1 - source.reach);
    }
    oldest = std::min(oldest, std::max(frame, source.begin));
  }
  return oldest;
}

// Whether any step computed a row.
bool Stream::pass() {
  bool moved = false;
  full_.clear();
  for (std::size_t i = 0; i < goals_.size(); ++i) {
    const Step& step = program_->steps[i];
    Index rows = goals_[i];
    for (const Source& source : step.sources) {
      rows = std::min(rows, rows_allowed(source, rings_[source.signal].end()));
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
  const SubnormalsFlushed flushed;
  while (true) {
    const bool moved = pass();
    if (moved && !full_.empty()) continue;
    if (finished()) return;
    if (full_.empty()) throw std::logic_error("the stream's outputs are longer than it can fill");
    // The rings are sized for inputs that keep in step. One that runs ahead has to wait somewhere.
    for (Index signal : full_) rings_[signal].grow();
  }
}

void Stream::run(std::span<const Chunk> inputs, std::span<const Chunk> outputs, bool last) {
  if (program_->can_throw) save(before_);
  try {
    const auto is_zero = [](Index count) { return count == 0; };
    if (!start_ && std::ranges::all_of(now_.received, is_zero)) {
      bool silent = true;
      for (std::size_t i = 0; i < goals_.size(); ++i) {
        silent &= program_->steps[i].kind != Kind::output || now_.done[i] == 0;
      }
      if (silent) start_afresh();
    }
    for (std::size_t i = 0; i < inputs.size(); ++i) chunk_lengths_[i] = inputs[i].length;
    measure(chunk_lengths_, last);
    for (std::size_t i = 0; i < goals_.size(); ++i) {
      const Step& step = program_->steps[i];
      if (step.kind == Kind::output) goals_[i] = now_.done[i] + outputs[step.port].length;
    }
    inputs_ = inputs;
    outputs_ = outputs;
    advance();
  } catch (...) {
    if (program_->can_throw) restore(before_);
    throw;
  }
  std::copy_n(lengths_.begin(), program_->inputs, now_.received.begin());
  if (last) reset();
}

}  // namespace dilconv::cpu::stream
