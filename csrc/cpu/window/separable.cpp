// The separable algorithm, which takes every window. A tile's inputs are reduced one axis after
// another between two scratch buffers that stay in cache, so each tensor crosses the bus once.
#include "cpu/runtime/threads.h"
#include "cpu/window/schedule.h"

namespace dilconv::cpu::window {
namespace {

// What every call of a plan shares.
struct Reduction {
  WindowProblem problem;
  WindowKernels kernels;
  WindowSchedule schedule;
  std::vector<Index> operand_pitch, result_pitch, index_pitch;
  Index operand_size = 1;
  Index tile_bytes, lanes_bytes, worker_bytes;

  Reduction(const WindowProblem& p, const WindowKernels& k, WindowSchedule s)
      : problem(p), kernels(k), schedule(std::move(s)) {
    const std::size_t rank = p.axes.size();
    operand_pitch.resize(rank), result_pitch.resize(rank), index_pitch.resize(rank);
    Index result_size = 1;
    for (std::size_t a = rank; a-- > 0;) {
      operand_pitch[a] = operand_size;
      result_pitch[a] = result_size;
      if (p.with_indices) index_pitch[a] = operand_size / p.indexing.channels % p.indexing.cells;
      operand_size *= p.axes[a].input;
      result_size *= p.axes[a].output;
    }
    tile_bytes = scratch_bytes(schedule.tile_size, k.bytes);
    lanes_bytes = scratch_bytes(schedule.lanes_size, k.bytes);
    worker_bytes = 2 * tile_bytes + 2 * lanes_bytes + scratch_bytes(schedule.blocks_size, k.bytes);
  }
};

// Extends the last segment by `next` if they form one progression.
void append(std::vector<Segment>& segments, const Segment& next) {
  if (!segments.empty() && next.outputs == 1) {
    Segment& last = segments.back();
    const Index advance = last.outputs == 1 ? next.first - last.first : last.advance;
    if (last.count == next.count && (last.count < 2 || last.distance == next.distance) &&
        next.first == last.first + last.outputs * advance) {
      last.advance = advance;
      ++last.outputs;
      return;
    }
  }
  segments.push_back(next);
}

void find_segments(std::vector<Segment>& segments, const WindowAxis& axis, Range outputs,
                   Range inputs, bool blocks) {
  segments.clear();
  for (Index o = outputs.begin; o < outputs.end;) {
    Reads reads = axis.reads(o);
    Index alike = 1, distance = axis.step;
    if (axis.base == 1 && reads.count == axis.taps) {
      const Index room = axis.input - 1 - reads.first - (axis.taps - 1) * axis.step;
      alike = std::min(room / axis.stride + 1, outputs.end - o);
    }
    if (reads.count > 0) reads.first -= inputs.begin;
    if (blocks) reads = axis.block_reads(reads, inputs.size(), distance);
    append(segments, {alike, reads.first, alike > 1 ? axis.stride : 1, reads.count,
                      reads.count > 1 ? distance : 0});
    o += alike;
  }
}

class alignas(64) Worker {
 public:
  Worker(const Reduction& reduction, const Buffers& buffers, void* scratch)
      : reduction_(reduction),
        problem_(reduction.problem),
        kernels_(reduction.kernels),
        buffers_(buffers),
        rank_(static_cast<int>(problem_.axes.size())),
        axes_(rank_),
        tiles_{byte_offset(scratch, 0), byte_offset(scratch, reduction.tile_bytes)},
        lanes_(byte_offset(scratch, 2 * reduction.tile_bytes)) {}

  void run(Index tile) {
    const Index operand_offset = locate(tile);
    const std::vector<WindowPass>& passes = reduction_.schedule.passes;
    char* current = tiles_[0];
    std::optional<Fold> in_place;
    if (!passes.empty()) in_place = operand_as_source(passes.front(), operand_offset);
    if (in_place) {
      current = byte_offset(buffers_[kWindowOperand], operand_offset * kernels_.bytes);
    } else {
      load(current);
      if (problem_.divide == Divide::operand) divide(current, &AxisState::inputs);
    }
    for (const WindowPass& pass : passes) {
      char* target = tiles_[current == tiles_[0]];
      reduce(pass, target, current, in_place ? *in_place : scratch_as_source(pass));
      in_place.reset();
      current = target;
    }
    if (problem_.divide == Divide::result) divide(current, &AxisState::outputs);
    store(current);
  }

 private:
  struct AxisState {
    Range outputs, inputs;
    Index extent = 0;  // of the data in hand: inputs before the axis's pass, outputs after
    // Neighbouring tiles often share these, so they last until `outputs` changes.
    std::vector<Segment> segments;
    std::vector<std::int32_t> counts;
  };

  // Nested loops over a box of a tensor, outermost first.
  struct Loop {
    Index count, pitch, index_pitch;
  };

  // Returns the offset of the tile's first input.
  Index locate(Index tile) {
    Index offset = 0;
    for (int a = rank_ - 1; a >= 0; --a) {
      const WindowAxis& axis = problem_.axes[a];
      AxisState& state = axes_[a];
      const Index extent = reduction_.schedule.tile[a], across = ceil_div(axis.output, extent);
      const Index begin = tile % across * extent;
      tile /= across;
      if (state.outputs.empty() || state.outputs.begin != begin) {
        state.outputs = {begin, std::min(begin + extent, axis.output)};
        state.inputs = axis.hull(state.outputs);
        state.segments.clear();
        state.counts.clear();
      }
      state.extent = state.inputs.size();
      offset += state.inputs.begin * reduction_.operand_pitch[a];
    }
    return offset;
  }

  Index extents(int begin, int end) const {
    Index size = 1;
    for (int a = begin; a < end; ++a) size *= axes_[a].extent;
    return size;
  }

  Fold scratch_as_source(const WindowPass& pass) const {
    const Index inner = extents(pass.axis + 1, rank_);
    return {extents(0, pass.axis), inner, axes_[pass.axis].extent * inner, inner, {}};
  }

  // The first pass reads the operand itself where two pitches describe the tile.
  std::optional<Fold> operand_as_source(const WindowPass& pass, Index offset) const {
    if (kernels_.widens || problem_.divide == Divide::operand) return {};
    const std::vector<Index>& pitch = reduction_.operand_pitch;
    Fold fold = scratch_as_source(pass);
    Index end = offset + kernels_.lanes, inner = 1, outer = 1;
    for (int a = rank_ - 1; a >= 0; --a) {
      const Index extent = axes_[a].extent;
      if (extent == 0) return {};
      end += (extent - 1) * pitch[a];
      if (extent == 1 || a == pass.axis) continue;
      if (a < pass.axis && outer == 1) fold.outer_pitch = pitch[a];
      if (pitch[a] != (a > pass.axis ? inner : outer * fold.outer_pitch)) return {};
      (a > pass.axis ? inner : outer) *= extent;
    }
    fold.position_pitch = pitch[pass.axis];
    if (end > reduction_.operand_size) return {};
    if ((pass.transposed || pass.blocks) && fold.position_pitch != fold.inner) return {};
    return fold;
  }

  void reduce(const WindowPass& pass, char* target, const char* source, Fold fold) {
    const WindowAxis& axis = problem_.axes[pass.axis];
    AxisState& state = axes_[pass.axis];
    if (state.segments.empty()) {
      find_segments(state.segments, axis, state.outputs, state.inputs, pass.blocks);
    }
    fold.segments = state.segments;
    const Index inputs = std::exchange(state.extent, state.outputs.size());
    if (fold.inner == 0) return;
    if (!pass.transposed && !pass.blocks) return kernels_.fold(target, source, fold);

    const Index group = pass.transposed ? kernels_.lanes : 1, inner = fold.inner * group;
    const Index width = state.extent * fold.inner;
    char* const folded = lanes_ + reduction_.lanes_bytes;
    char* const blocks = folded + reduction_.lanes_bytes;
    for (Index row = 0; row < fold.outer; row += group) {
      const int rows = static_cast<int>(std::min(group, fold.outer - row));
      const char* in = source + row * fold.outer_pitch * kernels_.bytes;
      char* out = target + row * width * kernels_.bytes;
      if (pass.transposed) {
        kernels_.rows_to_lanes(lanes_, in, rows, inputs * fold.inner, fold.outer_pitch);
        in = lanes_;
      }
      if (pass.blocks) {
        // A block longer than the tile is never whole, so any such length will do.
        const Index block = std::min(axis.most_reads(), inputs / axis.step + 2);
        kernels_.scan_blocks(blocks, in, inputs * inner, block, axis.step * inner);
        in = blocks;
      }
      kernels_.fold(pass.transposed ? folded : out, in, {1, inner, 0, inner, fold.segments});
      if (pass.transposed) kernels_.lanes_to_rows(out, folded, rows, width);
    }
  }

  // Calls move(offset in the tensor, offset in scratch, rows) over one side of the tile.
  template <class Move>
  void for_each_rows(Range AxisState::* side, const std::vector<Index>& pitch, bool indexed,
                     const Move& move) {
    Index first = 0, first_index = 0;
    loops_.assign(2, {1, 1, 0});
    for (int a = 0; a < rank_; ++a) {
      const Range range = axes_[a].*side;
      const Loop loop{range.size(), pitch[a], indexed ? reduction_.index_pitch[a] : 0};
      if (range.empty()) return;
      first += range.begin * loop.pitch;
      first_index += range.begin * loop.index_pitch;
      if (loop.count == 1) continue;
      Loop& last = loops_.back();
      if (last.pitch == loop.count * loop.pitch &&
          last.index_pitch == loop.count * loop.index_pitch) {
        last = {last.count * loop.count, loop.pitch, loop.index_pitch};
      } else {
        loops_.push_back(loop);
      }
    }
    if (loops_.back().pitch != 1) loops_.push_back({1, 1, 0});
    const Loop run = loops_.end()[-1], row = loops_.end()[-2];
    const Index size = extents(0, rank_);
    for (Index done = 0, number = 0; done < size; done += row.count * run.count, ++number) {
      Index offset = first, index = first_index, rest = number;
      for (auto loop = loops_.rbegin() + 2; rest > 0; rest /= loop->count, ++loop) {
        offset += rest % loop->count * loop->pitch;
        index += rest % loop->count * loop->index_pitch;
      }
      move(offset, done * kernels_.bytes,
           Rows{row.count, run.count, row.pitch, index, row.index_pitch, run.index_pitch});
    }
  }

  void load(char* scratch) {
    const int bytes = element_size(problem_.dtype);
    for_each_rows(&AxisState::inputs, reduction_.operand_pitch, true,
                  [&](Index offset, Index at, const Rows& rows) {
                    kernels_.load(scratch + at,
                                  byte_offset(buffers_[kWindowOperand], offset * bytes), rows);
                  });
  }

  void store(const char* scratch) {
    const int bytes = element_size(problem_.dtype);
    Index* indices = static_cast<Index*>(buffers_[kWindowIndices]);
    for_each_rows(&AxisState::outputs, reduction_.result_pitch, false,
                  [&](Index offset, Index at, const Rows& rows) {
                    kernels_.store(byte_offset(buffers_[kWindowResult], offset * bytes),
                                   indices ? indices + offset : nullptr, scratch + at, rows,
                                   buffers_[kWindowInit]);
                  });
  }

  // Axes whose count is the same throughout the tile only scale the divisor.
  void divide(char* scratch, Range AxisState::* side) {
    if (extents(0, rank_) == 0) return;
    int varying = -1;
    double factor = problem_.divisor;
    for (int a = 0; a < rank_; ++a) {
      std::vector<std::int32_t>& counts = axes_[a].counts;
      const Range range = axes_[a].*side;
      const Tally& tally = problem_.tallies[a];
      if (counts.empty()) {
        counts.push_back(static_cast<std::int32_t>(tally.at(range.begin)));
        // Counts that are full at both ends are full in between.
        if (counts[0] < tally.taps || tally.at(range.end - 1) < tally.taps) {
          for (Index i = range.begin + 1; i < range.end; ++i) counts.push_back(tally.at(i));
        }
      }
      if (counts.size() > 1) varying = a;
      if (counts.size() == 1) factor *= counts[0];
    }
    constexpr std::int32_t kOne = 1;
    if (varying < 0) return kernels_.divide(scratch, &kOne, 1, extents(0, rank_), factor);
    const Index runs = axes_[varying].extent, inner = extents(varying + 1, rank_);
    for (Index row = 0, rows = extents(0, varying); row < rows; ++row) {
      double row_factor = factor;
      Index rest = row;
      for (int a = varying - 1; a >= 0; rest /= axes_[a--].extent) {
        if (axes_[a].counts.size() > 1) row_factor *= axes_[a].counts[rest % axes_[a].extent];
      }
      kernels_.divide(scratch + row * runs * inner * kernels_.bytes, axes_[varying].counts.data(),
                      runs, inner, row_factor);
    }
  }

  const Reduction& reduction_;
  const WindowProblem& problem_;
  const WindowKernels& kernels_;
  const Buffers& buffers_;
  const int rank_;
  std::vector<AxisState> axes_;
  std::vector<Loop> loops_;
  char* const tiles_[2];
  char* const lanes_;
};

std::string describe(const WindowSchedule& schedule, Pairing pairing) {
  std::string text;
  for (const Index extent : schedule.tile)
    text += (text.empty() ? "" : "x") + std::to_string(extent);
  for (const WindowPass& pass : schedule.passes) {
    if (pass.transposed) text += " transposed" + std::to_string(pass.axis);
    if (pass.blocks) text += " blocks" + std::to_string(pass.axis);
  }
  return pairing == Pairing::wide ? text + " wide" : text;
}

Plan make_plan(Reduction reduction, Pairing pairing) {
  Plan plan;
  plan.algorithm = "separable";
  plan.variant = describe(reduction.schedule, pairing);
  plan.cost = reduction.schedule.cycles / kCyclesPerSecond;
  plan.workspace = reduction.schedule.workers * reduction.worker_bytes;
  plan.run = [reduction = std::move(reduction)](const Buffers& buffers, const Launch& launch) {
    const WindowSchedule& schedule = reduction.schedule;
    // Each is built on its own thread, so that no two share a cache line of the heap.
    std::vector<std::optional<Worker>> workers(schedule.workers);
    for_each_task(launch, schedule.workers, schedule.tiles, [&](Index tile, int worker) {
      if (!workers[worker]) {
        workers[worker].emplace(reduction, buffers,
                                byte_offset(launch.workspace, worker * reduction.worker_bytes));
      }
      workers[worker]->run(tile);
    });
  };
  return plan;
}

}  // namespace

std::vector<Plan> plan_separable(const WindowProblem& problem, const Settings& settings) {
  const bool packs = element_size(problem.dtype) <= 4 && problem.indexing.cells <= kMostPackedCells;
  const Pairing pairing = !problem.with_indices ? Pairing::none
                          : packs               ? Pairing::packed
                                                : Pairing::wide;
  const auto kernels_for = [&](Pairing pairs) {
    return window_kernels(settings.isa, problem.dtype, problem.reducer, pairs);
  };
  const WindowKernels kernels = kernels_for(pairing);
  const WindowSchedule best = cheapest_schedule(problem, kernels, settings);
  std::vector<Plan> plans{make_plan({problem, kernels, best}, pairing)};
  if (!settings.every_variant) return plans;

  std::vector<Index> smaller = best.tile;
  for (Index& extent : smaller) extent = ceil_div(2 * extent, 5);
  const auto add = [&](Pairing pairs, const std::vector<Index>& tile, ForcedPasses forced) {
    const WindowKernels chosen = kernels_for(pairs);
    plans.push_back(make_plan(
        {problem, chosen, schedule_tile(problem, chosen, tile, settings, forced)}, pairs));
  };
  add(pairing, smaller, {false, false});
  add(pairing, smaller, {true, true});
  add(pairing, best.tile, {true, false});
  add(pairing, best.tile, {false, true});
  if (pairing == Pairing::packed) add(Pairing::wide, smaller, {false, true});
  return plans;
}

}  // namespace dilconv::cpu::window
