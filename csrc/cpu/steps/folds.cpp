// Steps that fold an axis away: sums and extremes, the layer norm, and a norm's moments.
#include <cmath>

#include "cpu/conv/staging/staging.h"
#include "cpu/runtime/moments.h"
#include "cpu/steps/steps.h"

namespace dilconv::cpu {
namespace {

constexpr Index kTaskValues = 16384, kLine = 16;

// Whether `next` takes the place of `best`: a NaN does, once.
bool beats(Folding folding, float next, float best) {
  return best == best && !(folding == Folding::max ? next <= best : next >= best);
}

// The first of `count` rows that holds each column's extreme. `best` has room for a row.
void locate(Folding folding, const float* values, Index count, Index step, Index width, float* best,
            Index* result) {
  std::copy_n(values, width, best);
  std::fill_n(result, width, 0);
  for (Index r = 1; r < count; ++r) {
    for (Index c = 0; c < width; ++c) {
      const float next = values[r * step + c];
      const bool wins = beats(folding, next, best[c]);
      best[c] = wins ? next : best[c];
      result[c] = wins ? r : result[c];
    }
  }
}

}  // namespace

Plan plan_fold(const FoldProblem& problem, const Settings& settings) {
  const StepKernels& kernels = step_kernels_for(settings.isa);
  const int workers =
      workers_to_move(1.0 * problem.outer * problem.folded * problem.inner, settings);
  const Chunks inners(problem.inner,
                      std::clamp(kTaskValues / problem.folded, 4 * kLine, 64 * kLine), kLine);
  const Chunks outers(problem.outer,
                      std::max<Index>(kTaskValues / problem.folded / problem.inner, 1), 1);
  const auto task = [=, &kernels](const Buffers& buffers, Index number, float* scratch) {
    const Range inner = inners[number % inners.count], outer = outers[number / inners.count];
    const int folding = static_cast<int>(problem.folding);
    const bool by_rows = problem.inner == 1 && !problem.locates;
    for (Index o = outer.begin; o < (by_rows ? outer.begin + 1 : outer.end); ++o) {
      float* const source =
          static_cast<float*>(buffers[0]) + o * problem.outer_stride + inner.begin;
      const Index first = o * problem.inner + inner.begin;
      if (problem.locates) {
        locate(problem.folding, source, problem.folded, problem.folded_stride, inner.size(),
               scratch, static_cast<Index*>(buffers[1]) + first);
        continue;
      }
      float* const result = static_cast<float*>(buffers[1]) + first;
      by_rows ? kernels.fold_columns[folding](result, {source, problem.outer_stride}, outer.size(),
                                              problem.folded)
              : kernels.fold_rows[folding](result, {source, problem.folded_stride}, problem.folded,
                                           inner.size());
      for (Index i = 0; problem.averages && i < (by_rows ? outer : inner).size(); ++i)
        result[i] /= problem.folded;
    }
  };
  return plan_tasks("fold", workers, outers.count * inners.count, inners.width, task);
}

Plan plan_layer_norm(Index rows, Index width, Index x_stride, Index result_stride, float epsilon,
                     const Settings& settings) {
  const StepKernels& kernels = step_kernels_for(settings.isa);
  const Chunks parts(rows, std::max<Index>(kTaskValues / 2 / width, 1), 1);
  return plan_tasks(
      "layer norm", workers_to_move(2.0 * rows * width, settings), parts.count, 0,
      [=, &kernels](const Buffers& buffers, Index task, float*) {
        const auto row = [&](int buffer, Index step) {
          return Rows{static_cast<float*>(buffers[buffer]) + parts[task].begin * step, step};
        };
        kernels.normalize({row(0, x_stride), row(1, result_stride), static_cast<float*>(buffers[2]),
                           static_cast<float*>(buffers[3]), parts[task].size(), width, epsilon});
      });
}

Plan plan_moment_sums(const MomentsProblem& problem, const Settings& settings) {
  const Kernels<float>& kernels = kernels_for<float>(settings.isa);
  ConvProblem posed{.dtype = problem.dtype,
                    .batch = problem.batch,
                    .out_channels = problem.channels,
                    .axes = {},
                    .input = problem.strides,
                    .weight = {},
                    .output = problem.strides,
                    .side = {},
                    .epilogue = {.moments = true},
                    .prologue = {}};
  for (int a = 0; a < kAxes; ++a) posed.axes[a] = {problem.size[a], problem.size[a]};
  const Conv conv = to_conv(posed);
  const bool planar = is_planar(conv.output), in_place = problem.dtype == DType::float32;
  const Chunks sets(problem.channels, planar ? kLine / 4 : 8 * kLine, planar ? 1 : kLine);
  const Blocking blocking(
      conv, {.inputs = 0x1p40, .outputs = 2.0 * kTaskValues / sets.width, .run_overhead = 64});
  const Index pitch = planar ? blocking.output_cells() + kLine : sets.width;
  const auto task = [=, &kernels](const Buffers& buffers, Index number, float* scratch) {
    const Range channels = sets[planar ? number / blocking.count() : number % sets.count];
    const Block block = blocking.block(planar ? number % blocking.count() : number / sets.count);
    const Region region = Region::output(conv, conv.output, block);
    Moments& moments = *static_cast<Moments*>(buffers[1]);
    if (in_place) return region.add_moments(kernels, moments, buffers[0], channels);
    const Staged<float> staged{scratch, pitch, planar};
    region.load(kernels, buffers[0], channels, staged);
    const Index cells = block.output.stride(0) * block.output.axes[0].size();
    for (Index n = 0; n < block.output.batch.size(); ++n) {
      std::pair<double, double> sums[8 * kLine];
      kernels.add_moments[planar](sums, staged.at(n * cells, 0), cells, pitch, channels.size());
      moments.add(block.output.batch.begin + n, channels.begin,
                  std::span(sums).first(channels.size()));
    }
  };
  return plan_tasks("moments", workers_to_move(conv.outputs() * problem.channels, settings),
                    sets.count * blocking.count(),
                    in_place ? 0 : pitch * (planar ? sets.width : blocking.output_cells()), task);
}

std::vector<Plan> plan_moments(const MomentsProblem& problem, const Settings& settings) {
  Plan plan = plan_moment_sums(problem, settings);
  const Index rows = problem.per_sample ? problem.batch : 1;
  const double count =
      1.0 * problem.batch / rows * problem.size[0] * problem.size[1] * problem.size[2];
  const std::size_t sums_at = round_up(plan.workspace, kWorkspaceAlignment);
  plan.workspace = sums_at + rows * problem.channels * sizeof(Moments::Sums);
  plan.run = [=, add = std::move(plan.run)](const Buffers& buffers, const Launch& launch) {
    Moments moments(static_cast<std::byte*>(launch.workspace) + sums_at, rows, problem.channels);
    moments.clear();
    add({buffers[0], &moments}, launch);
    auto* const means = static_cast<float*>(buffers[1]);
    moments.write(problem.groups, count, means, means + rows * problem.groups);
  };
  return {plan};
}

}  // namespace dilconv::cpu
