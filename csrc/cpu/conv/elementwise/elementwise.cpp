// Passes that visit each output once: the epilogue's gradient, the epilogue of a zero sum, and a
// change of layout. They stage tensors the way round that their result is stored.
#include <numeric>

#include "cpu/conv/backend.h"
#include "cpu/conv/driver.h"
#include "cpu/conv/split_sums.h"
#include "cpu/conv/staging/output_writer.h"
#include "cpu/steps/step_kernels.h"

namespace dilconv::cpu {
namespace {

template <class Real>
struct Pointwise : Driver<Real> {
  using Base = Driver<Real>;
  using Base::blocking, Base::conv, Base::kernels, Base::workspace;

  Pointwise(const Conv& problem, const Settings& settings, const Strides& result)
      : Base(problem, settings), planar(is_planar(result)) {
    const Index channels = conv.groups * conv.out_channels;
    const Index planes = std::clamp<double>(kValues / conv.outputs(), 1, 64);
    const bool alike = planar == is_planar(conv.output);
    chunks =
        planar ? Chunks(channels, alike ? planes : 16, 1) : Chunks(channels, 256, kernels.lanes);
    const double cells = std::max(kValues / chunks.width, 64.0);
    blocking = Blocking(conv, {cells, cells});
    pitch =
        planar ? round_up(blocking.output_cells(), kernels.lanes) + kernels.lanes : chunks.width;
    const Index size = pitch * (planar ? chunks.width : blocking.output_cells());
    first = workspace.template per_worker<Real>(size);
    second = workspace.template per_worker<Real>(size);
    this->cycles = elapsed(conv.outputs() * channels / 2, workspace.workers(), workspace.workers());
  }

  Staged<Real> staged(Slot<Real> slot, const Launch& launch, int worker) const {
    return {workspace.at(slot, launch, worker), pitch, planar};
  }
  Index rows(const Block& block, Range channels) const {
    return planar ? channels.size() : block.output.cells();
  }
  // Calls visit(block, channels, worker) for every part of the output.
  template <class Visit>
  void for_each_part(const Launch& launch, const Visit& visit) const {
    const Index tasks = chunks.count * blocking.count();
    for_each_task(launch, workspace.workers(), tasks, [&](Index task, int worker) {
      const auto [chunk, block] = this->split(task, chunks.count);
      visit(blocking.block(block), chunks[chunk], worker);
    });
  }

  static constexpr double kValues = 4096;
  bool planar;
  Chunks chunks;
  Index pitch;
  Slot<Real> first, second;
};

template <class Real>
struct Fill : Pointwise<Real> {
  using Base = Pointwise<Real>;
  using Base::conv, Base::kernels, Base::workspace;

  Fill(const Conv& problem, const Settings& settings) : Base(problem, settings, problem.output) {}

  void run(const Buffers& buffers, const Launch& launch) const {
    this->for_each_part(launch, [&](const Block& block, Range channels, int worker) {
      const Staged<Real> sums = this->staged(this->first, launch, worker);
      kernels.zero(sums.data, 1, 0, this->rows(block, channels) * sums.pitch);
      OutputWriter<Real>(kernels, conv, buffers, block, workspace.at(this->second, launch, worker))
          .write(channels, sums);
    });
  }
};

// Its Conv has the source for output and the copy for side.
template <class Real>
struct Copy : Pointwise<Real> {
  using Base = Pointwise<Real>;
  using Base::conv, Base::kernels;

  Copy(const Conv& problem, const Settings& settings) : Base(problem, settings, problem.side) {}

  void run(const Buffers& buffers, const Launch& launch) const {
    this->for_each_part(launch, [&](const Block& block, Range channels, int worker) {
      const Staged<Real> values = this->staged(this->first, launch, worker);
      Region::output(conv, conv.output, block).load(kernels, buffers[kGrad], channels, values);
      Region::output(conv, conv.side, block).store(kernels, buffers[kResult], channels, values);
    });
  }
};

// Its Conv has the saved tensor for input, the gradient for output and the result for side.
template <class Real>
struct EpilogueGrad : Pointwise<Real> {
  using Base = Pointwise<Real>;
  using Base::blocking, Base::chunks, Base::conv, Base::kernels, Base::planar, Base::workspace;

  EpilogueGrad(const Conv& problem, const Settings& settings)
      : Base(problem, settings,
             problem.epilogue.activation == Activation::none ? problem.output : problem.side),
        // Planar channels keep a vector of sums each.
        sums({chunks.count, blocking.count(), 1, chunks.width * (planar ? kernels.lanes : 1), 1},
             workspace),
        steps(step_kernels_for(settings.isa, sizeof(Real) == 4 ? DType::float32 : DType::float64)) {
  }

  void run(const Buffers& buffers, const Launch& launch) const {
    sums.run(
        kernels, workspace, launch,
        [&](Index chunk, Index block, Real* totals, int worker) {
          add(buffers, launch, worker, blocking.block(block), chunks[chunk], totals);
        },
        [&](Index chunk, Index, const Real* totals, int) {
          const Index each = planar ? kernels.lanes : 1;
          auto* const bias_grad = static_cast<Real*>(buffers[kBiasGrad]);
          for (Index c = chunks[chunk].begin; bias_grad && c < chunks[chunk].end;
               ++c, totals += each) {
            bias_grad[c] = std::accumulate(totals, totals + each, Real{});
          }
        });
  }

  void add(const Buffers& buffers, const Launch& launch, int worker, const Block& block,
           Range channels, Real* totals) const {
    const Staged<Real> grads = this->staged(this->first, launch, worker);
    const Index cells = block.output.cells(), lanes = kernels.lanes;
    Region::output(conv, conv.output, block).load(kernels, buffers[kGrad], channels, grads);
    const Epilogue& epilogue = conv.epilogue;
    if (epilogue.activation != Activation::none) {
      const Staged<Real> saved = this->staged(this->second, launch, worker);
      Region::output(conv, conv.input, block).load(kernels, buffers[kSaved], channels, saved);
      Real slopes[64 / sizeof(Real)];  // the widest vector
      std::ranges::fill(slopes, epilogue.negative_slope);
      const Rows vectors{grads.data, lanes};
      steps.map[static_cast<int>(gradient_of(epilogue.activation))](
          {{saved.data, lanes},
           vectors,
           {slopes, 0},
           vectors,
           this->rows(block, channels) * grads.pitch / lanes,
           lanes});
      Region::output(conv, conv.side, block).store(kernels, buffers[kResult], channels, grads);
    }
    if (!buffers[kBiasGrad]) return;
    if (!planar) {
      return kernels.add_rows(totals, grads.data, cells, grads.pitch,
                              round_up(channels.size(), lanes));
    }
    kernels.zero(grads.data + cells, channels.size(), grads.pitch, round_up(cells, lanes) - cells);
    for (Index c = 0; c < channels.size(); ++c) {
      kernels.add_rows(totals + c * lanes, grads.at(0, c), ceil_div(cells, lanes), lanes, lanes);
    }
  }

  SplitSums<Real> sums;
  const StepKernels& steps;
};

Conv as_conv(const EpilogueGradProblem& problem) {
  ConvProblem conv;
  conv.dtype = problem.dtype;
  conv.batch = problem.batch;
  conv.out_channels = problem.channels;
  for (int a = 0; a < kAxes; ++a) conv.axes[a] = {problem.size[a], problem.size[a]};
  conv.input = problem.saved;
  conv.output = problem.grad;
  conv.side = problem.result;
  conv.epilogue = {problem.activation, problem.negative_slope};
  return to_conv(conv);
}

}  // namespace

Plan plan_fill(const Conv& conv, const Settings& settings) {
  Conv one_tap = conv;
  one_tap.in_channels = 1;
  return make_plan<Fill>("fill", one_tap, settings);
}

std::vector<Plan> plan_epilogue_grad(const EpilogueGradProblem& problem, const Settings& settings) {
  return {make_plan<EpilogueGrad>("direct", as_conv(problem), settings)};
}

Plan plan_copy(const EpilogueGradProblem& problem, const Settings& settings) {
  return make_plan<Copy>("copy", as_conv(problem), settings);
}

}  // namespace dilconv::cpu
