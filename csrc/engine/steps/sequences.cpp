// Steps that audio models add: recurrent layers, Fourier transforms and noise. Streams run the same
// kernels.
#include <atomic>

#include "cpu/runtime/threads.h"
#include "cpu/runtime/workspace.h"
#include "cpu/steps/fourier.h"
#include "cpu/steps/noise.h"
#include "cpu/stream/recurrence.h"
#include "engine/planner.h"

namespace dilconv::engine {
namespace {

namespace stream = cpu::stream;
using cpu::Rows;

// The rows of one task of a product, and the values of one task of a transform or of noise.
constexpr Index kTaskRows = 96, kTaskValues = 1 << 14;

View in_order(const Site& site, Index input) {
  if (!site.has(input)) return {};
  const View& view = site.view(input);
  return site.planner.as_dense(site, view, memory_order(view.rank(), false));
}

// The inputs of a `recur` step.
enum {
  kSequence,
  kEntry,
  kEntryBias,
  kHidden,
  kHiddenBias,
  kProjection,
  kFirstResult,
  kFirstMemory
};

stream::Cell cell_of(const Site& site) {
  return static_cast<stream::Cell>(site.number(0, 0, stream::kCells - 1));
}

// The result is flat: the outputs as [step][sequence][value], and then the last cell state.
Type infer_recur(const Site& site) {
  const Shape &x = site.floats(kSequence), &weight = site.floats(kHidden);
  site.number(1, 0, 1);
  site.require(x.size() == 3 && weight.size() == 2 && element_count(x) && element_count(weight),
               "it takes steps, sequences and values");
  const Index gates = weight[0], width = weight[1], hidden = gates / gate_count(cell_of(site));
  const auto has_shape = [&](Index input, const Shape& shape, bool may_lack = false) {
    return (may_lack && !site.has(input)) || site.floats(input) == shape;
  };
  site.require(hidden * gate_count(cell_of(site)) == gates && has_shape(kEntry, {gates, x[2]}) &&
                   has_shape(kEntryBias, {gates}, true) && has_shape(kHiddenBias, {gates}, true) &&
                   has_shape(kProjection, {width, hidden}, width == hidden) &&
                   (cell_of(site) == stream::Cell::lstm || !site.has(kProjection)) &&
                   has_shape(kFirstResult, {x[1], width}) &&
                   has_shape(kFirstMemory, {x[1], hidden}),
               "its weights or states do not match");
  element_count({x[0], x[1], gates});
  return {DType::float32, {element_count({x[0], x[1], width}) + x[1] * hidden}};
}

// torch's weights are outputs by inputs.
stream::Panels pack(const stream::StreamKernels& kernels, const void* weight, const Shape& shape,
                    void* panels) {
  return pack_panels(kernels, nullptr, weight, shape[1], shape[0], {1, shape[1]}, panels);
}

// Adds a call whose body is given the panels of one input. A constant is packed only once.
using WithPanels = std::function<void(const Buffers&, const Launch&, stream::Panels)>;
void add_product(const Site& site, const char* name, Index input, cpu::Workspace workspace,
                 std::vector<View> buffers, WithPanels body) {
  Planner& planner = site.planner;
  const stream::StreamKernels& kernels = cpu::stream_kernels_for(planner.settings.isa);
  const Shape shape = site.floats(input);
  const std::size_t bytes = panel_bytes(kernels, shape[1], shape[0]), last = buffers.size();
  buffers.push_back(in_order(site, input));
  Index constant = site.value(input) - planner.program.inputs.size();
  if (!Range{0, std::ssize(planner.program.constants)}.contains(constant)) constant = -1;
  const std::size_t own = workspace.bytes();
  const WeightPacking packing{bytes, sentence("recur ", kernels.lanes, " ", kernels.panel), {}};
  Call call{{{site.index, name, text_of(buffers[0].shape), "", ""}},
            {},
            {},
            own + (constant < 0 ? bytes : 0),
            {}};
  for (const View& view : buffers) call.storages.push_back(view.place.storage);
  call.run = [=, &kernels](const Frame& frame) {
    Buffers addresses;
    for (std::size_t i = 0; i <= last; ++i) addresses.set(i, frame.at(buffers[i].place));
    const auto fill = [&](void* memory) { pack(kernels, addresses[last], shape, memory); };
    std::shared_ptr<void> kept;
    void* panels = static_cast<std::byte*>(frame.launch.workspace) + own;
    if (constant >= 0) kept = frame.packed[constant]->get(packing, own_packing_bytes(bytes), fill);
    kept ? void(panels = kept.get()) : fill(panels);
    body(addresses, frame.launch, {panels, shape[1], shape[0]});
  };
  planner.calls.push_back(std::move(call));
}

// The input's share of the gates comes first, for all steps. Then threads share out the sequences.
View plan_recur(const Site& site) {
  Planner& planner = site.planner;
  const stream::StreamKernels& kernels = cpu::stream_kernels_for(planner.settings.isa);
  const Shape &shape = site.floats(kSequence), &weight = site.floats(kHidden);
  const Index steps = shape[0], count = shape[1], rows = steps * count, gates = weight[0];
  const Index width = weight[1], hidden = gates / gate_count(cell_of(site));
  const auto workers_for = [&](Index depth) {
    return cpu::workers_worth_waking(1.0 * rows * gates * depth, planner.settings.threads);
  };

  const View given = planner.scratch({DType::float32, {rows, gates}}, {0, 1});
  add_product(site, "recur_input", kEntry, cpu::Workspace(),
              {in_order(site, kSequence), in_order(site, kEntryBias), given},
              [=, &kernels, workers = workers_for(shape[2])](
                  const Buffers& buffers, const Launch& launch, stream::Panels panels) {
                cpu::for_each_task(
                    launch, workers, ceil_div(rows, kTaskRows), [&](Index task, int) {
                      const Index first = task * kTaskRows, depth = panels.depth;
                      const Rows x = kernels.shifted({buffers[0], depth}, first * depth);
                      const stream::Segment whole{0, 0, depth};
                      kernels.multiply({&x,
                                        {&whole, 1},
                                        panels,
                                        {buffers[1], 0},
                                        kernels.shifted({buffers[2], gates}, first * gates),
                                        std::min(kTaskRows, rows - first)});
                    });
              });

  const int workers = std::min<Index>(workers_for(width), count);
  const Index share = std::min(ceil_div(count, workers), kTaskRows);
  cpu::Workspace workspace(workers);
  const auto scratch = workspace.per_worker<float>(share * (gates + hidden));
  const auto projection =
      workspace.shared<std::byte>(site.has(kProjection) * panel_bytes(kernels, hidden, width));
  const View result = planner.scratch(site.result(), {0});
  add_product(
      site, "recur", kHidden, workspace,
      {given, in_order(site, kHiddenBias), in_order(site, kProjection),
       in_order(site, kFirstResult), in_order(site, kFirstMemory), result},
      [=, &kernels, cell = cell_of(site), backwards = site.number(1, 0, 1)](
          const Buffers& buffers, const Launch& launch, stream::Panels panels) {
        stream::Recurrence layer{cell, panels, {}, buffers[1]};
        if (buffers[2]) {
          layer.projection =
              pack(kernels, buffers[2], {width, hidden}, workspace.at(projection, launch));
        }
        float* const memory = static_cast<float*>(buffers[5]) + rows * width;
        std::memcpy(memory, buffers[4], count * hidden * sizeof(float));
        cpu::for_each_task(launch, workers, ceil_div(count, share), [&](Index task, int worker) {
          const auto at = [&](void* all, Index step, Index size) {
            return kernels.shifted({all, size}, (step * count + task * share) * size);
          };
          Rows before = at(buffers[3], 0, width);
          for (Index i = 0; i < steps; ++i) {
            const Index step = backwards ? steps - 1 - i : i;
            const Rows now = at(buffers[5], step, width);
            layer.advance(kernels, at(buffers[0], step, gates), before, at(memory, 0, hidden), now,
                          std::min(share, count - task * share),
                          workspace.at(scratch, launch, worker));
            before = now;
          }
        });
      });
  return result;
}

// Along the last axis. A spectrum has its real parts there, and then its imaginary parts.
Type infer_fourier(const Site& site) {
  Shape shape = site.floats(0);
  const Index size = site.number(0, 1, cpu::Fourier::kLargest), spectrum = size / 2 * 2 + 2;
  const bool inverse = site.number(1, 0, 1);
  site.require(cpu::Fourier::takes(size), "its size has a prime factor above 4096");
  site.require(!shape.empty() && shape.back() == (inverse ? spectrum : size),
               "its input has another size");
  shape.back() = inverse ? size : spectrum;
  return {DType::float32, shape};
}

View plan_fourier(const Site& site) {
  const View source = in_order(site, 0);
  const View result = site.planner.scratch(site.result(), memory_order(source.rank(), false));
  const Index from = source.shape.back(), to = result.shape.back();
  const Index rows = element_count(source.shape) / from, share = ceil_div(kTaskValues, from);
  const cpu::Fourier fourier(site.number(0, 1, cpu::Fourier::kLargest));
  const auto body = [=, inverse = site.number(1, 0, 1)](const Buffers& buffers, Index task,
                                                        float* scratch) {
    for (Index row = task * share; row < std::min(rows, (task + 1) * share); ++row) {
      const float* const x = static_cast<const float*>(buffers[0]) + row * from;
      float* const y = static_cast<float*>(buffers[1]) + row * to;
      auto* const room = reinterpret_cast<double*>(scratch);
      inverse ? fourier.inverse(x, y, room) : fourier.forward(x, y, room);
    }
  };
  constexpr double kMovesPerValue = 16;  // that take as long as transforming it
  const int workers = cpu::workers_to_move(kMovesPerValue * rows * from, site.planner.settings);
  site.planner.add(
      site.index,
      cpu::plan_tasks("fourier", workers, ceil_div(rows, share), 2 * fourier.scratch(), body),
      {source, result});
  return result;
}

Type infer_noise(const Site& site) {
  site.number(0, 0, 1), site.number(1, 0, kLargestSize);
  return {DType::float32, site.sizes()};
}

View plan_noise(const Site& site) {
  const View result =
      site.planner.scratch(site.result(), memory_order(site.result().rank(), false));
  const cpu::Noise noise{static_cast<cpu::Distribution>(site.number(0, 0, 1)), 0, 1};
  const Index count = element_count(result.shape), seed = site.number(1, 0, kLargestSize);
  const int workers = cpu::workers_to_move(count, site.planner.settings);
  const auto fill = [=](const Buffers& buffers, const Launch& launch) {
    static std::atomic<std::uint64_t> runs;  // so that no two draw the same
    const std::uint64_t key = cpu::random_bits(seed, runs++);
    cpu::for_each_task(launch, workers, ceil_div(count, kTaskValues), [&](Index task, int) {
      const Index first = task * kTaskValues;
      noise.fill(key, first, static_cast<float*>(buffers[0]) + first,
                 std::min(kTaskValues, count - first));
    });
  };
  site.planner.add(site.index, {"noise", "", "", 0, 0, fill}, {result});
  return result;
}

}  // namespace

const StepRule kRecur{infer_recur, plan_recur}, kFourier{infer_fourier, plan_fourier},
    kNoise{infer_noise, plan_noise};

}  // namespace dilconv::engine
