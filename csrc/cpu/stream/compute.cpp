// Runs a step in stretches over which no tap meets the end of a ring or the edge of its padding.
#include <limits>

#include "core/validation/checks.h"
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
  if (step.kind != Kind::product || step.instructions.empty()) return false;
  const auto& [function, operands] = step.instructions[0];
  return function == Function::add && operands[0].tap == Operand::kOwnRow &&
         operands[1].tap != Operand::kOwnRow;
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
      repeats_[next] = {};
      if (frame < source.begin || frame >= end) {
        taps_[next++] = locate_padded(source, frame, rows);
      } else if (constant) {
        limit(rows, end - frame, source.stride);
        repeats_[next] = {signal.width, signal.capacity};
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
  return ring.oldest() <= frame && frame < ring.end() ? Rows{ring.at(frame), 0} : fill;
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
  const Strided tensor{
      static_cast<std::byte*>(chunk.data) + row * time_stride * element_size(step.dtype),
      cells_.data(), time_stride};
  const auto& kernels = inward ? program_->kernels.read : program_->kernels.write;
  kernels[static_cast<int>(step.dtype)](tensor, frames, rows, width);
}

// Rows are frames, unless a part repeats more often than there are frames.
inline void Stream::multiply(const Step& step, Rows result, Index rows) {
  const StreamKernels& kernels = program_->kernels;
  const auto kernel = step.kind == Kind::product ? kernels.multiply : kernels.multiply_depthwise;
  const bool has_side = adds_side(step);
  for (const Part& part : step.parts) {
    const Panels weights = program_->matrices[part.matrix].panels();
    const Rows target = kernels.shifted(result, part.offset);
    const Rows side =
        has_side ? kernels.shifted(operand(step.instructions[0].operands[1]), part.offset) : Rows{};
    if (part.repeats == 1) {
      kernel({taps_.data(), part.segments, weights, side, target, rows});
      continue;
    }
    const bool across = part.repeats > rows;
    for (Index i = 0; i < (across ? rows : part.repeats); ++i) {
      const auto at = [&](Rows all, Index apart) {
        return across ? kernels.shifted({all.data, apart}, i * all.step)
                      : kernels.shifted(all, i * apart);
      };
      for (const Segment& segment : part.segments) {
        repeated_taps_[segment.tap] = at(taps_[segment.tap], part.source_step);
      }
      kernel({repeated_taps_.data(), part.segments, weights,
              has_side ? at(side, part.result_step) : side, at(target, part.result_step),
              across ? part.repeats : rows});
    }
  }
}

inline void Stream::run_kernel(Index index, Index row, Rows result, Index rows) {
  const Step& step = program_->steps[index];
  const StreamKernels& kernels = program_->kernels;
  switch (step.kind) {
    case Kind::input:
      return transfer(step, row - now_.received[step.port], result, rows);
    case Kind::product:
    case Kind::depthwise:
      return multiply(step, result, rows);
    case Kind::gather:
      return kernels.gather(taps_.data(), step.moves, result, rows);
    case Kind::accumulate: {
      auto* const sums = reinterpret_cast<double*>(now_.carried[index].data());
      if (row == 0) std::fill_n(sums, result.step, 0);
      return kernels.accumulate(operand(step.first), sums, result, rows, result.step);
    }
    case Kind::ramp:
      return kernels.ramp(step.start, step.slope, row, result.data, rows);
    case Kind::external: {
      const SubnormalMode mode(false);  // any thread that torch starts would inherit ours for good
      return step.compute(taps_.data(), result, rows);
    }
    case Kind::lookup:
      return look_up(step, result, rows);
    case Kind::extreme:
      return kernels.extreme(step.extreme, operand(step.first), step.count, result, rows,
                             result.step);
    case Kind::recur:
      return step.sequences.along_time ? recur_along_time(index, row, result, rows)
                                       : recur_across(step, result, rows);
    case Kind::fourier:
      return transform(step, result, rows);
    case Kind::noise:
      return draw(step, row, result, rows);
    case Kind::map:
    case Kind::output:
      return;
  }
}

// Frames that lie end to end make one long row, which has few partial vectors. A narrow constant is
// stored several times over, so that it can take part in such rows.
inline void Stream::apply(const Step& step, Rows result, Index rows) {
  const Index width = result.step;
  for (const auto& [function, operands] : std::span(step.instructions).subspan(adds_side(step))) {
    const auto map = program_->functions.map[static_cast<int>(function)];
    Rows given[] = {result, result, result};
    Index together = rows;
    for (int i = 0; i < operand_count(function); ++i) {
      if (operands[i].tap == Operand::kOwnRow) continue;
      given[i] = operand(operands[i]);
      if (given[i].step == width) continue;
      const Repeats repeats = repeats_[operands[i].tap];
      together = std::min(together, repeats.width == width ? repeats.copies : 1);
    }
    if (together == rows) {
      map({given[0], given[1], given[2], result, 1, rows * width});
    } else if (together == 1) {
      map({given[0], given[1], given[2], result, rows, width});
    } else {
      const Index long_rows = rows / together, span = together * width, done = long_rows * span;
      const auto joined = [&](Rows all) { return Rows{all.data, all.step ? span : 0}; };
      const auto rest = [&](Rows all) {
        return program_->kernels.shifted(all, all.step ? done : 0);
      };
      map({joined(given[0]), joined(given[1]), joined(given[2]), joined(result), long_rows, span});
      map({rest(given[0]), rest(given[1]), rest(given[2]), rest(result), 1, rows * width - done});
    }
  }
  if (step.is_integer && !program_->kernels.are_exact(result.data, rows * width)) {
    refuse("an integer in ", step.layer, " is too large for the stream, which holds them exactly ",
           "only below 2^", program_->size == sizeof(float) ? "24" : "53");
  }
}

}  // namespace dilconv::cpu::stream
