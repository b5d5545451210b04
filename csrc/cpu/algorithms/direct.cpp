// The direct forward pass, which accepts every problem.
//
// Vectors run along output channels. Inputs are staged as [cell][channel], weights are packed as
// [group][panel of outputs][chunk of inputs][tap][input][output], and sums are
// [panel][cell][output]. A block's outputs are sorted by their live taps, so no tap in the padding
// is ever multiplied.
#include <cstring>

#include "cpu/algorithms/algorithms.h"
#include "cpu/live_taps.h"
#include "cpu/multiplier.h"
#include "cpu/output_writer.h"

namespace dilconv::cpu {
namespace {

// Outputs with the same live taps.
struct OutputClass {
  std::array<Range, kAxes> taps;
  Range rows;  // in the list of RowPairs
};

void classify(const Conv& conv, const Block& block, std::vector<OutputClass>& classes,
              std::vector<RowPair>& rows) {
  const std::vector<Span> spans[] = {live_spans(conv, block, 0), live_spans(conv, block, 1),
                                     live_spans(conv, block, 2)};
  rows.resize(block.output.cells());
  Index count = 0;
  for (const Span& zs : spans[0]) {
    for (const Span& ys : spans[1]) {
      for (const Span& xs : spans[2]) {
        const Index first = count;
        for (Index n = 0; n < block.output.batch.size(); ++n) {
          for (Index z = zs.slots.begin; z < zs.slots.end; ++z) {
            for (Index y = ys.slots.begin; y < ys.slots.end; ++y) {
              const Index input =
                  block.input.cell(n, block.input_slot(0, z), block.input_slot(1, y), 0);
              const Index output = block.output.cell(n, z, y, 0);
              for (Index x = xs.slots.begin; x < xs.slots.end; ++x) {
                rows[count++] = {input + x * block.jumps[2], output + x};
              }
            }
          }
        }
        classes.push_back({{zs.taps, ys.taps, xs.taps}, {first, count}});
      }
    }
  }
}

template <class Real>
class DirectForward : public Driver<Real> {
  using Base = Driver<Real>;
  using Base::blocking, Base::conv, Base::kernels, Base::room;

 public:
  using Base::workspace;

  DirectForward(const Conv& problem, const Settings& settings, bool repairs)
      : Base(problem, settings),
        multiplier_(multiplier_for(kernels, conv.dtype, settings)),
        repairs_(repairs) {
    const int workers = workspace.workers();
    const bool few_taps = conv.taps() < 4;
    panels_ = Chunks(conv.out_channels, kPanelBytes / sizeof(Real), kernels.lanes);
    ins_ = Chunks(conv.in_channels, few_taps ? 256 : 64, kPackedInputs);
    words_ = ceil_div(ins_[0].size(), multiplier_.channels);
    pitch_ = spread_pitch<Real>(ins_.width);
    // A task takes several panels, unless that leaves too few tasks of a useful size.
    Index panels = few_taps ? 8 : 4;
    const auto tasks_per_block = [&] { return conv.groups * ceil_div(panels_.count, panels); };
    while (panels > 1 && this->share_of_outputs(tasks_per_block()) < kFewestOutputs) panels /= 2;
    bundles_ = Chunks(panels_.count, panels, 1);

    const Index bundle_width = bundles_.width * panels_.width;
    const double share = std::max(this->share_of_outputs(tasks_per_block()), kFewestOutputs);
    blocking = Blocking(conv, {room(320 * kKiB, pitch_),
                               std::min({room(384 * kKiB, bundle_width), share, 1024.0})});
    const Index cells = blocking.output_cells();
    const Index parts = conv.groups * panels_.count * ins_.count;
    packed_ = workspace.template shared<Real>(parts * part_size());
    if (multiplier_.unsigned_a) {
      offsets_ = workspace.template shared<Real>(parts * conv.taps() * panels_.width);
    }
    if (multiplier_.pack_rows) {
      unpacked_ = workspace.template per_worker<Real>(conv.taps() * kPackedInputs * panels_.width);
    }
    inputs_ = workspace.template per_worker<Real>(blocking.input_cells() * pitch_);
    sums_ = workspace.template per_worker<Real>(cells * bundle_width);
    spare_ = workspace.template per_worker<Real>(cells * panels_.width);

    const double live = conv.live_share(), taps = conv.taps() * live;
    const double blocks = blocking.count(), tasks = blocks * conv.groups * bundles_.count;
    const double products =
        product_cycles(kernels, conv.outputs() / blocks, panels_.width, taps * words_, taps) +
        taps * words_ * panels_.width * sizeof(Real) *
            cycles_per_byte(parts * part_size() * sizeof(Real)) / 2;
    const double staging =
        copy_cycles(kernels, conv, conv.input, blocking.input_traffic(), ins_[0].size(), false);
    const double storing = copy_cycles(kernels, conv, conv.output, blocking.output_traffic(),
                                       panels_[0].size(), false);
    const double per_group =
        ins_.count * (blocks * panels_.count * products +
                      bundles_.count * staging * (multiplier_.pack_rows ? 1.3 : 1)) +
        panels_.count * storing + bundles_.count * 2 * conv.outputs();
    this->cycles = elapsed(conv.groups * per_group + tasks * kBlockCycles, tasks, workers) +
                   elapsed(weight_cycles(kernels, conv), parts, workers);
  }

  void run(const Buffers& buffers, const Launch& launch) const {
    const int workers = workspace.workers();
    for_each_task(launch, workers, conv.groups * panels_.count * ins_.count,
                  [&](Index part, int worker) { pack(buffers, launch, worker, part); });
    for_each_task(launch, workers, conv.groups * bundles_.count * blocking.count(),
                  [&](Index task, int worker) {
                    const Block block = blocking.block(task % blocking.count());
                    const Index set = task / blocking.count();
                    if (block.empty()) return;
                    compute(buffers, launch, worker, block, set / bundles_.count,
                            bundles_[set % bundles_.count]);
                  });
  }

 private:
  static constexpr Index kPanelBytes = 256;
  static constexpr Index kPackedInputs = 16;  // whole vectors and whole words on every target
  static constexpr double kFewestOutputs = 128;

  Index tap_pitch() const { return words_ * panels_.width; }
  Index part_size() const { return conv.taps() * tap_pitch(); }
  Index part_of(Index group, Index panel, Index chunk) const {
    return (group * panels_.count + panel) * ins_.count + chunk;
  }

  void pack(const Buffers& buffers, const Launch& launch, int worker, Index part) const {
    const Index group = part / ins_.count / panels_.count, width = panels_.width;
    const Range outs = panels_[part / ins_.count % panels_.count], ins = ins_[part % ins_.count];
    Real* const packed = workspace.at(packed_, launch) + part * part_size();
    if (!multiplier_.pack_rows) {
      return StagedWeights<Real>::of(conv, group, outs, ins, packed, width, tap_pitch())
          .load(kernels, conv, buffers[kWeight]);
    }
    Real* const unpacked = workspace.at(unpacked_, launch, worker);
    const int channels = multiplier_.channels;
    for (Index first = 0; first < ins.size(); first += kPackedInputs) {
      const Range some{ins.begin + first, std::min(ins.end, ins.begin + first + kPackedInputs)};
      StagedWeights<Real>::of(conv, group, outs, some, unpacked, width, kPackedInputs * width)
          .load(kernels, conv, buffers[kWeight]);
      for (Index tap = 0; tap < conv.taps(); ++tap) {
        for (Index i = 0, word = first / channels; i < some.size(); i += channels, ++word) {
          multiplier_.pack_rows(unpacked + (tap * kPackedInputs + i) * width, some.size() - i,
                                width, packed + tap * tap_pitch() + word * width,
                                round_up(outs.size(), kernels.lanes));
        }
      }
    }
    if (!multiplier_.unsigned_a) return;
    // What each tap would sum to on zeros, which are held as 128.
    Real zeros;
    std::memset(&zeros, 128, sizeof zeros);
    for (Index tap = 0; tap < conv.taps(); ++tap) {
      const Segment segment{0, tap * tap_pitch(), ceil_div(ins.size(), channels)};
      multiplier_.multiply(
          {.a = &zeros,
           .b = packed,
           .c = workspace.at(offsets_, launch) + (part * conv.taps() + tap) * width,
           .rows = 1,
           .vectors = ceil_div(outs.size(), kernels.lanes),
           .b_step = width,
           .segments = &segment,
           .segment_count = 1});
    }
  }

  // Starts a product's sums at minus what its live taps will add for holding `a` unsigned.
  void start_below_offset(const Launch& launch, const Product<Real>& product, Index first_part,
                          const std::vector<Segment>& segments) const {
    std::uint32_t start[kPanelBytes / 4] = {}, offsets[kPanelBytes / 4] = {};
    const Index bytes = product.vectors * kernels.lanes * sizeof(Real);
    for (Index part = first_part; part < first_part + ins_.count; ++part) {
      for (const Segment& segment : segments) {
        const Index tap = part * conv.taps() + segment.b / tap_pitch();
        std::memcpy(offsets, workspace.at(offsets_, launch) + tap * panels_.width, bytes);
        for (Index i = 0; i < kPanelBytes / 4; ++i) start[i] -= offsets[i];
      }
    }
    for (Index r = 0; r < product.rows; ++r) {
      std::memcpy(product.c + product.row_pairs[r].c * product.c_row, start, bytes);
    }
  }

  void compute(const Buffers& buffers, const Launch& launch, int worker, const Block& block,
               Index group, Range panels) const {
    const OutputWriter<Real> writer(kernels, conv, buffers, block,
                                    workspace.at(spare_, launch, worker), repairs_);
    const auto outs = [&](Index panel) {
      return shifted(panels_[panel], group * conv.out_channels);
    };
    const auto sums = [&](Index panel) {
      const Index offset = (panel - panels.begin) * block.output.cells() * panels_.width;
      return Staged<Real>{workspace.at(sums_, launch, worker) + offset, panels_.width};
    };
    if (repairs_) {
      while (!panels.empty() && !writer.needs_repair(outs(panels.end - 1), sums(panels.begin))) {
        --panels.end;
      }
      if (panels.empty()) return;
    }

    std::vector<OutputClass> classes;
    std::vector<RowPair> rows;
    std::vector<Segment> segments;
    classify(conv, block, classes, rows);
    const Region region = Region::input(conv, block, Zeros::none);
    const Staged<Real> inputs{workspace.at(inputs_, launch, worker), pitch_};
    for (Index chunk = 0; chunk < ins_.count; ++chunk) {
      const Range ins = ins_[chunk];
      region.load(kernels, buffers[kInput], shifted(ins, group * conv.in_channels), inputs);
      if (multiplier_.pack_columns) {
        multiplier_.pack_columns(inputs.data, block.input.cells(), ins.size(), pitch_);
      }
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        const Index part = part_of(group, panel, chunk);
        const bool last = panel + 1 == panels.end;
        const Index next =
            last ? part_of(group, panels.begin, (chunk + 1) % ins_.count) : part + ins_.count;
        const Real* const packed = workspace.at(packed_, launch);
        for (const OutputClass& outputs : classes) {
          tap_segments(conv, block, outputs.taps, pitch_, tap_pitch(),
                       ceil_div(ins.size(), multiplier_.channels), segments);
          const bool most = next != part && 3 * outputs.rows.size() > block.output.cells();
          const Product<Real> product{
              .a = inputs.data,
              .b = packed + part * part_size(),
              .c = sums(panel).data,
              .rows = outputs.rows.size(),
              .vectors = ceil_div(panels_[panel].size(), kernels.lanes),
              .a_row = pitch_,
              .a_step = 1,
              .b_step = panels_.width,
              .c_row = panels_.width,
              .row_pairs = rows.data() + outputs.rows.begin,
              .accumulate = chunk > 0 || multiplier_.unsigned_a,
              .upcoming = packed + next * part_size(),
              .upcoming_bytes = most ? part_size() * Index{sizeof(Real)} : 0};
          if (chunk == 0 && multiplier_.unsigned_a) {
            start_below_offset(launch, product, part, segments);
          }
          multiply_in_stages(multiplier_, product, segments, kLongestReduction);
        }
        if (chunk + 1 == ins_.count)
          writer.write(outs(panel), sums(panel), multiplier_.integer_sums);
      }
    }
  }

  const Multiplier<Real>& multiplier_;
  bool repairs_;
  Chunks panels_, ins_, bundles_;
  Index words_, pitch_;
  Slot<Real> packed_, offsets_, unpacked_, inputs_, sums_, spare_;
};

}  // namespace

std::vector<Plan> plan_direct(const Conv& conv, const Settings& settings) {
  if (conv.pass == Pass::weight_grad) return {plan_direct_weight_grad(conv, settings)};
  return {make_plan<DirectForward>("direct", conv, settings, false)};
}

Plan plan_direct_repair(const Conv& conv, const Settings& settings) {
  return make_plan<DirectForward>("direct", conv, settings, true);
}

}  // namespace dilconv::cpu
