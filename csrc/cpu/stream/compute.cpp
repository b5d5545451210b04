// Runs a step in stretches over which no tap meets the end of a ring or the edge of its padding.
#include <limits>

#include "cpu/runtime/subnormals.h"
#include "cpu/stream/stream.h"

namespace dilconv::cpu::stream {
namespace {

// A stretch is short enough that its instructions find it in the nearest cache, unless it would
// then be too short to repay the loading of weights.
constexpr Index kFewestStretchRows = 96;

// Cuts `rows` down to those that start within the next `frames`.
void limit(Index& rows, Index frames, Index stride) {
  if ((rows - 1) * stride >= frames) rows = ceil_div(frames, stride);
}

// Whether the first instruction is a sum that the product does in its registers.
bool adds_side(const Step& step) {
  return step.kind == Kind::product && !step.instructions.empty() &&
         step.instructions[0].function == Function::add;
}

}  // namespace

void Stream::compute(Index index, Index rows) {
  const Step& step = program_->steps[index];
  for (Index &row = now_.done[index], end = row + rows; row < end; row += rows) {
    rows = end - row;
    if (step.kind == Kind::output) {
      rows = locate_taps(step, row, rows);
      transfer(step, row - goals_[index] + outputs_[step.port].length, operand(step.first), rows);
      continue;
    }
    Ring& ring = rings_[step.result];
    const Rows result{ring.at(ring.end()), step.frames * program_->signals[step.result].width};
    const Index row_bytes = result.step * program_->size;
    if (rows > kFewestStretchRows && rows * row_bytes > program_->stretch_bytes &&
        step.kind != Kind::external) {
      const Index most = std::max(kFewestStretchRows, program_->stretch_bytes / row_bytes);
      rows = ceil_div(rows, ceil_div(rows, most));
    }
    limit(rows, ring.unbroken(ring.end()), step.frames);
    rows = locate_taps(step, row, rows);
    run_kernel(index, row, result, rows);
    apply(step, result, rows);
    ring.advance(rows * step.frames);
  }
}

// Fills taps_ from `row` on, and returns for how many of the `rows` they hold.
inline Index Stream::locate_taps(const Step& step, Index row, Index rows) {
  Index next = 0;
  for (const Source& source : step.sources) {
    const Signal& signal = program_->signals[source.signal];
    Ring& ring = rings_[source.signal];
    const bool constant = signal.writer < 0;
    Index end = constant ? std::numeric_limits<Index>::max() : ring.end();
    if (source.padding != Padding::none) end = std::min(end, value(source.end));
    for (const Index tap : source.taps) {
      const Index frame = row * source.stride + tap;
      copies_[next] = 0;
      if (frame < source.begin || frame >= end) {
        taps_[next++] = locate_padded(source, frame, rows);
      } else if (constant) {
        limit(rows, end - frame, source.stride);
        copies_[next] = signal.capacity;
        taps_[next++] = {ring.data(), 0};
      } else {
        limit(rows, std::min(end - frame, ring.unbroken(frame)), source.stride);
        taps_[next++] = {ring.at(frame), source.stride * signal.width};
      }
    }
  }
  return rows;
}

Rows Stream::locate_padded(const Source& source, Index frame, Index& rows) {
  const Index begin = source.begin;
  const Rows fill{rings_[source.fill].data(), 0};
  if (frame < begin) limit(rows, begin - frame, source.stride);
  if (source.padding == Padding::none || source.padding == Padding::constant) return fill;

  const Index end = value(source.end);
  if (source.padding == Padding::replicate) {
    frame = frame < begin ? begin : end - 1;
  } else {
    rows = 1;
    // torch refuses to reflect a signal that is no longer than its padding. Codecs first extend it
    // with zeros, and so does this.
    const Index padding = std::max(begin - source.padded_begin, value(source.padded_end) - end);
    const Index edge = std::max(end - 1, begin + padding);
    frame = frame < begin ? 2 * begin - frame : std::min(frame, 2 * edge - frame);
  }
  if (frame < begin || frame >= end) return fill;
  Ring& ring = rings_[source.signal];
  if (program_->signals[source.signal].writer < 0) return {ring.data(), 0};
  return frame < ring.end() ? Rows{ring.at(frame), 0} : fill;
}

inline Rows Stream::operand(Operand operand) const {
  const Rows tap = taps_[operand.tap];
  return {static_cast<std::byte*>(tap.data) + operand.offset * program_->size, tap.step};
}

// Copies between frames and a chunk, starting `row` frames into the chunk.
void Stream::transfer(const Step& step, Index row, Rows frames, Index rows) {
  const bool inward = step.kind == Kind::input;
  const Chunk& chunk = (inward ? inputs_ : outputs_)[step.port];
  Index width = 1, time_stride = 0, dense_stride = 1;
  cells_[0] = 0;
  for (Index axis = std::ssize(step.shape) - 1; axis >= 0; --axis) {
    const Index size = step.shape[axis];
    const Index stride = chunk.strides.empty() ? dense_stride : chunk.strides[axis];
    dense_stride *= size < 0 ? chunk.length : size;
    if (size < 0) {
      time_stride = stride;
      continue;
    }
    for (Index cell = width; cell < width * size; ++cell) {
      cells_[cell] = cells_[cell - width] + stride;
    }
    width *= size;
  }
  const Strided tensor{static_cast<std::byte*>(chunk.data) + row * time_stride * program_->size,
                       cells_.data(), time_stride};
  (inward ? program_->kernels.read : program_->kernels.write)(tensor, frames, rows, width);
}

inline void Stream::run_kernel(Index index, Index row, Rows result, Index rows) {
  const Step& step = program_->steps[index];
  const StreamKernels& kernels = program_->kernels;
  switch (step.kind) {
    case Kind::input:
      return transfer(step, row - now_.received[step.port], result, rows);
    case Kind::product:
    case Kind::depthwise:
      for (const Part& part : step.parts) {
        const Matrix& matrix = program_->matrices[part.matrix];
        const Rows target{static_cast<std::byte*>(result.data) + part.offset * program_->size,
                          result.step};
        Rows side{};
        if (adds_side(step)) {
          const Operand whole = step.instructions[0].operand;
          side = operand({whole.tap, whole.offset + part.offset});
        }
        const Panels weights{matrix.panels.data(), matrix.depth, matrix.columns};
        (step.kind == Kind::product ? kernels.multiply : kernels.multiply_depthwise)(
            {taps_.data(), part.segments, weights, side, target, rows});
      }
      return;
    case Kind::gather:
      return kernels.gather(taps_.data(), step.moves, result, rows);
    case Kind::accumulate:
      return kernels.accumulate(operand(step.first), now_.sums[index].data(), result, rows,
                                result.step);
    case Kind::ramp:
      return kernels.ramp(step.start, step.slope, row, result.data, rows);
    case Kind::external: {
      const SubnormalMode mode(false);  // any thread that torch starts would inherit ours for good
      return step.compute(taps_.data(), result, rows);
    }
    case Kind::map:
    case Kind::output:
      return;
  }
}

inline void Stream::apply(const Step& step, Rows result, Index rows) {
  const Index width = result.step;
  Rows a = step.kind == Kind::map ? operand(step.first) : result;
  for (const auto [function, other] : std::span(step.instructions).subspan(adds_side(step))) {
    const auto map = program_->kernels.map[static_cast<int>(function)];
    const bool unary = function >= Function::abs;
    const Rows b = unary ? a : operand(other);
    // Frames that lie end to end make one long row, which has few partial vectors.
    const Index copies = unary ? 0 : copies_[other.tap];
    if (a.step == width && b.step == width) {
      map({a, b, result, 1, rows * width});
    } else if (a.step == width && copies > 1) {
      const Index long_rows = rows / copies, span = copies * width, done = long_rows * span;
      map({{a.data, span}, b, {result.data, span}, long_rows, span});
      const auto rest = [&](Rows all) {
        return Rows{static_cast<std::byte*>(all.data) + done * program_->size, 0};
      };
      map({rest(a), b, rest(result), 1, rows * width - done});
    } else {
      map({a, b, result, rows, width});
    }
    a = result;
  }
}

}  // namespace dilconv::cpu::stream
