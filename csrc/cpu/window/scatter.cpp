// A task owns a slab of input rows in one batch entry and visits, in
// order, the output rows that can reach it. So no two threads share a cell, and sums repeat
// exactly.
#include "cpu/window/scatter.h"

#include "cpu/runtime/fill.h"
#include "cpu/runtime/threads.h"
#include "cpu/window/window_kernels.h"

namespace dilconv::cpu::window {
namespace {

constexpr Index kValuesAtOnce = 2048;

// Adds `count` cells of `channels` values to the slab, which holds the cells `owned`.
template <class Real>
void add_cells(void* slab, Range owned, const void* values, const Index* indices, Index count,
               Index channels) {
  Real* sums = static_cast<Real*>(slab);
  const Real* terms = static_cast<const Real*>(values);
  const auto add = [&](Index i, Index pitch, Index channel) {
    const std::uint64_t cell = std::uint64_t(indices[i]) - owned.begin;
    if (cell < std::uint64_t(owned.size())) sums[cell * pitch + channel] += terms[i];
  };
  if (channels == 1) {
    for (Index i = 0; i < count; ++i) add(i, 1, 0);
    return;
  }
  for (Index i = 0; i < count * channels; i += channels) {
    for (Index c = 0; c < channels; ++c) add(i + c, channels, c);
  }
}

struct Scatter {
  ScatterProblem problem;
  WindowKernels kernels;
  WindowAxis readers;                   // the first axis, transposed
  Index input_row = 1, output_row = 1;  // cells
  Index slab_rows = 1, slabs = 1;       // per batch entry
  Index cells_at_once = 1;
  Index slab_bytes = 0, worker_bytes = 0;  // half types add up in scratch memory

  void run(Index task, const Buffers& buffers, char* scratch) const {
    const WindowAxis& axis = problem.axes.front();
    const Index entry = task / slabs, first_row = task % slabs * slab_rows;
    const Range rows{first_row, std::min(first_row + slab_rows, axis.input)};
    const Range owned{rows.begin * input_row, rows.end * input_row};
    const Index channels = problem.channels, bytes = element_size(problem.dtype);
    char* result = byte_offset(buffers[kScatterResult],
                               (entry * axis.input * input_row + owned.begin) * channels * bytes);
    char* slab = kernels.widens ? scratch : result;
    fill_floats(slab, owned.size() * channels * kernels.bytes / sizeof(float), 0);

    const Range outputs = readers.hull(rows);
    const Index end = (entry * axis.output + outputs.end) * output_row;
    for (Index cell = (entry * axis.output + outputs.begin) * output_row; cell < end;
         cell += cells_at_once) {
      const Index count = std::min(cells_at_once, end - cell);
      char* values = byte_offset(buffers[kScatterValues], cell * channels * bytes);
      if (kernels.widens) {
        kernels.load(scratch + slab_bytes, values, {1, count * channels});
        values = scratch + slab_bytes;
      }
      (kernels.bytes == 4
           ? add_cells<float>
           : add_cells<double>)(slab, owned, values,
                                static_cast<Index*>(buffers[kScatterIndices]) + cell * channels,
                                count, channels);
    }
    if (kernels.widens) kernels.store(result, nullptr, slab, {1, owned.size() * channels}, nullptr);
  }
};

}  // namespace

std::vector<Plan> plan_slabs(const ScatterProblem& problem, const Settings& settings) {
  const WindowAxis& axis = problem.axes.front();
  Scatter scatter{problem, window_kernels(settings.isa, problem.dtype, Reducer::sum, Pairing::none),
                  axis.transposed()};
  for (const WindowAxis& inner : std::span(problem.axes).subspan(1)) {
    scatter.input_row *= inner.input;
    scatter.output_row *= inner.output;
  }
  const Index row_size = scatter.input_row * problem.channels;
  // With several channels, neighbouring values go to different cache lines.
  const double per_value = problem.channels == 1 ? 4 : 10;
  const double cycles = static_cast<double>(problem.batch) *
                        (axis.input * row_size * element_size(problem.dtype) / kBytesPerCycle +
                         per_value * axis.output * scatter.output_row * problem.channels);
  const int workers = useful_workers(cycles, settings.threads);
  scatter.cells_at_once = ceil_div(kValuesAtOnce, problem.channels);

  // Outputs that straddle two slabs are visited twice, so slabs stay longer than a window.
  const Index window = (axis.taps - 1) * axis.dilation / axis.base + 1;
  const Index cached =
      std::max(settings.caches.level2 / 4 / (row_size * scatter.kernels.bytes), 4 * window);
  const Index shared = ceil_div(axis.input, ceil_div(workers, problem.batch));
  std::vector<Index> slab_rows{
      ceil_div(axis.input, ceil_div(axis.input, std::min(cached, shared)))};
  if (settings.every_variant) slab_rows.push_back(ceil_div(axis.input, 3));

  std::vector<Plan> plans;
  for (const Index rows : slab_rows) {
    scatter.slab_rows = rows;
    scatter.slabs = ceil_div(axis.input, rows);
    if (scatter.kernels.widens) {
      scatter.slab_bytes = scratch_bytes(rows * row_size, scatter.kernels.bytes);
      scatter.worker_bytes =
          scatter.slab_bytes +
          scratch_bytes(scatter.cells_at_once * problem.channels, scatter.kernels.bytes);
    }
    plans.push_back(
        {"slabs", std::to_string(rows) + " rows", "", cycles / workers / kCyclesPerSecond,
         static_cast<std::size_t>(workers * scatter.worker_bytes),
         [scatter, workers](const Buffers& buffers, const Launch& launch) {
           for_each_task(
               launch, workers, scatter.problem.batch * scatter.slabs, [&](Index task, int worker) {
                 scatter.run(task, buffers,
                             byte_offset(launch.workspace, worker * scatter.worker_bytes));
               });
         }});
  }
  return plans;
}

}  // namespace dilconv::cpu::window
