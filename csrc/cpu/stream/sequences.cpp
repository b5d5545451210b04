// The steps that go a frame at a time: tables, recurrent layers, Fourier transforms and noise.
#include "core/validation/checks.h"
#include "cpu/stream/stream.h"

namespace dilconv::cpu::stream {
namespace {

// Calls `body` with a value of the program's element type.
template <class Body>
void with_real(const Program& program, const Body& body) {
  program.size == sizeof(float) ? body(float{}) : body(double{});
}

template <class Real>
Real* row_of(Rows rows, Index row) {
  return static_cast<Real*>(rows.data) + row * rows.step;
}

}  // namespace

void Stream::look_up(const Step& step, Rows result, Index rows) {
  with_real(*program_, [&]<class Real>(Real) {
    const Index width = step.table_width;
    const auto* const table = reinterpret_cast<const Real*>(step.table.data());
    for (Index r = 0; r < rows; ++r) {
      for (Index i = 0; i < result.step / width; ++i) {
        const double given = row_of<Real>(operand(step.first), r)[i];
        const double index = given < 0 && step.wraps ? given + step.count : given;
        if (!(index >= 0 && index < step.count)) {
          throw AxisError(sentence("an index in ", step.layer, " is out of range: the table has ",
                                   step.count, " rows"));
        }
        std::copy_n(table + static_cast<Index>(index) * width, width,
                    row_of<Real>(result, r) + i * width);
      }
    }
  });
}

void Stream::recur_along_time(Index index, Index row, Rows result, Index rows) {
  const Step& step = program_->steps[index];
  const StreamKernels& kernels = program_->kernels;
  const Recurrence& layer = step.sequences.layer;
  const Index count = step.sequences.count, result_bytes = result.step * kernels.size;
  std::byte* const last = now_.carried[index].data();
  const Rows memory{last + result_bytes, layer.hidden()}, given = operand(step.first);
  if (row == 0) {
    std::memcpy(last, operand(step.sequences.first_result).data, result_bytes);
    std::memcpy(memory.data, operand(step.sequences.first_memory).data,
                count * layer.hidden() * kernels.size);
  }
  Rows before{last, layer.width()};
  for (Index r = 0; r < rows; ++r) {
    const Rows now = kernels.shifted({result.data, layer.width()}, r * result.step);
    layer.advance(kernels, kernels.shifted({given.data, layer.weights.columns}, r * given.step),
                  before, memory, now, count, scratch_.data());
    before = now;
  }
  std::memcpy(last, before.data, result_bytes);
}

// The rows of its products are a frame's sequences, or several frames if those are more.
void Stream::recur_across(const Step& step, Rows result, Index rows) {
  const StreamKernels& kernels = program_->kernels;
  const auto& [layer, count, positions, along_time, backwards, first_result, first_memory] =
      step.sequences;
  const bool by_frames = count < std::min(rows, kFramesTogether);
  const Index hidden = layer.hidden();
  for (Index row = 0; row < rows; row += by_frames ? kFramesTogether : 1) {
    const Index together = by_frames ? std::min(kFramesTogether, rows - row) : count;
    const Rows memory{scratch_.data(), hidden};
    void* const room = kernels.shifted(memory, together * hidden).data;
    for (Index sequence = 0; sequence < (by_frames ? count : 1); ++sequence) {
      const auto at = [&](Rows frames, Index position, Index width) {
        return kernels.shifted({frames.data, by_frames ? frames.step : width},
                               row * frames.step + (position * count + sequence) * width);
      };
      const Rows start = at(operand(first_memory), 0, hidden);
      for (Index i = 0; i < together; ++i) {
        std::memcpy(kernels.shifted(memory, i * hidden).data,
                    kernels.shifted(start, i * start.step).data, hidden * kernels.size);
      }
      Rows before = at(operand(first_result), 0, layer.width());
      for (Index i = 0; i < positions; ++i) {
        const Index position = backwards ? positions - 1 - i : i;
        const Rows now = at(result, position, layer.width());
        layer.advance(kernels, at(operand(step.first), position, layer.weights.columns), before,
                      memory, now, together, room);
        before = now;
      }
    }
  }
}

void Stream::transform(const Step& step, Rows result, Index rows) {
  const Fourier& fourier = *step.fourier;
  const Index samples = fourier.size(), spectrum = 2 * fourier.bins();
  auto* const scratch = reinterpret_cast<double*>(scratch_.data());
  with_real(*program_, [&]<class Real>(Real) {
    for (Index r = 0; r < rows; ++r) {
      const Real* const from = row_of<Real>(operand(step.first), r);
      Real* const to = row_of<Real>(result, r);
      for (Index i = 0; i < result.step / (step.inverse ? samples : spectrum); ++i) {
        step.inverse ? fourier.inverse(from + i * spectrum, to + i * samples, scratch)
                     : fourier.forward(from + i * samples, to + i * spectrum, scratch);
      }
    }
  });
}

void Stream::draw(const Step& step, Index row, Rows result, Index rows) {
  with_real(*program_, [&]<class Real>(Real) {
    step.noise.fill(random_bits(step.seed, signals_), static_cast<std::uint64_t>(row) * result.step,
                    row_of<Real>(result, 0), rows * result.step);
  });
}

}  // namespace dilconv::cpu::stream
