// The direct algorithm's driver: cuts a pool into tiles, and lists what their outputs read.
#include "cpu/runtime/threads.h"
#include "cpu/runtime/workspace.h"
#include "cpu/window/direct/pool.h"
#include "cpu/window/window_kernels.h"

namespace dilconv::cpu::window {
namespace {

// These keep a tile's lists short.
constexpr Index kMostLines = 512, kMostOutputs = 512, kMostRows = 2048, kMostRowsPerLine = 256;
constexpr Index kTasksPerWorker = 8;
// Going through all of a large window for each block of channels would read memory as that many
// streams. Pieces of it, each taken for every channel, are adjacent in memory.
constexpr Index kMostTapsAtOnce = 32, kLeastPieceTaps = 8, kPieceBytes = 8 << 10;
constexpr Index kLookaheadBytes = 1024;

Index cell_bytes(const Pool& pool) { return pool.channels * element_size(pool.dtype); }

Index piece_size(const Pool& pool) {
  return std::clamp(kPieceBytes / cell_bytes(pool), kLeastPieceTaps, kMostTapsAtOnce / 2);
}

// Cuts a row's taps evenly, into pieces of about `size`.
Index piece_taps(Index taps, Index size) { return ceil_div(taps, std::max<Index>(taps / size, 1)); }

Index most_inputs(const WindowAxis& axis) { return std::min(axis.most_reads(), axis.input); }

Index rows_per_line(const Pool& pool) {
  return most_inputs(pool.axes[0]) * most_inputs(pool.axes[1]);
}

// One dimension of the work, cut into parts of `size`. The last takes what is left.
struct Cut {
  Index total, size, parts;

  Cut(Index whole, Index part) : total(whole), size(part), parts(ceil_div(whole, part)) {}

  // Takes this cut's digit off a task's number.
  Range take(Index& task) const {
    if (parts == 1) return {0, total};
    const Index part = task % parts;
    task /= parts;
    return {part * size, part + 1 == parts ? total : (part + 1) * size};
  }
};

// What a worker's lists describe at present.
struct Listed {
  Index first_line, first_output;
};

class Direct {
 public:
  Direct(const Pool& pool, LanesHold lanes_hold, const PoolKernel& kernel, const Caches& caches,
         int workers, Index least_tasks, bool in_pieces)
      : pool_(pool),
        kernel_(kernel),
        lists_outputs_(lanes_hold != LanesHold::outputs),
        in_pieces_(in_pieces),
        piece_size_(piece_size(pool)),
        workspace_(workers) {
    // Inner dimensions are cut only as far as the outer ones give too few tasks.
    const auto cut = [&](Index total, Index multiple, Index most) {
      if (least_tasks == 1) return Cut(total, std::min(total, most));
      const Cut made(total,
                     std::min(std::max<Index>(total / least_tasks / multiple, 1) * multiple, most));
      least_tasks = ceil_div(least_tasks, made.parts);
      return made;
    };
    const bool of_channels = lanes_hold == LanesHold::channels;
    const Index width = pool.width().output, rows = rows_per_line(pool);
    const bool whole_lines = !lists_outputs_ || width <= kMostOutputs;
    entries_ = cut(pool.entries, of_channels ? 1 : kernel.block, pool.entries);
    lines_ = cut(pool.lines(), 1, whole_lines ? std::min(kMostLines, kMostRows / rows) : 1);
    outputs_ = lists_outputs_ ? cut(width, 1, kMostOutputs) : cut(width, kernel.lanes, width);
    // Threads that share the channels of each cell stride through memory, so no more than must.
    least_tasks = ceil_div(workers, tasks());
    channels_ = cut(pool.channels, kernel.block * kernel.lanes, pool.channels);
    channels_.parts -= channels_.parts > 1 && pool.channels % channels_.size > 0 &&
                       pool.channels % channels_.size < kernel.lanes;

    const WindowAxis& axis = pool.width();
    const Index advance = in_pieces ? piece_taps(most_inputs(axis), piece_size_) : axis.stride;
    lookahead_ = round_up(kLookaheadBytes, advance * cell_bytes(pool)) / element_size(pool.dtype);
    // The hardware prefetches well enough from a cache, unless streams lie close together.
    const bool is_far = pool.entries * pool.input_cells() * cell_bytes(pool) > caches.level3 / 4;
    fresh_taps_ = is_far || (in_pieces && cell_bytes(pool) < kLookaheadBytes) ? advance : 0;

    listed_ = workspace_.per_worker<Listed>(1);
    line_reaches_ = workspace_.per_worker<Reach>(lines_.size);
    rows_ = workspace_.per_worker<std::int32_t>(lines_.size * rows);
    output_reaches_ = workspace_.per_worker<Reach>(lists_outputs_ ? outputs_.size : 0);
    carry_ = workspace_.per_worker<float>(
        in_pieces ? 2 * (channels_.size + (kernel.block + 1) * kernel.lanes) : 0);
  }

  Index tasks() const { return entries_.parts * lines_.parts * outputs_.parts * channels_.parts; }
  std::size_t workspace_bytes() const { return workspace_.bytes(); }

  void operator()(const Buffers& buffers, const Launch& launch) const {
    for (int worker = 0; worker < workspace_.workers(); ++worker) {
      *workspace_.at(listed_, launch, worker) = {-1, -1};
    }
    for_each_task(launch, workspace_.workers(), tasks(),
                  [&](Index task, int worker) { run(task, buffers, launch, worker); });
  }

 private:
  void run(Index task, const Buffers& buffers, const Launch& launch, int worker) const {
    const Range channels = channels_.take(task), outputs = outputs_.take(task);
    const Range lines = lines_.take(task), entries = entries_.take(task);
    Reach* const line_reaches = workspace_.at(line_reaches_, launch, worker);
    std::int32_t* const rows = workspace_.at(rows_, launch, worker);
    Reach* const output_reaches = workspace_.at(output_reaches_, launch, worker);
    Listed& listed = *workspace_.at(listed_, launch, worker);
    if (listed.first_line != lines.begin) list_lines(lines, line_reaches, rows);
    if (lists_outputs_ && listed.first_output != outputs.begin) {
      for (Index o = outputs.begin; o < outputs.end; ++o) {
        output_reaches[o - outputs.begin] = reach(2, o);
      }
    }
    listed = {lines.begin, outputs.begin};

    const bool routes = pool_.pooling == Pooling::routed_sum;
    const PoolTile tile{
        .operand = buffers[routes ? +kScatterValues : +kWindowOperand],
        .result = buffers[routes ? +kScatterResult : +kWindowResult],
        .indices = static_cast<Index*>(buffers[routes ? +kScatterIndices : +kWindowIndices]),
        .init = routes ? nullptr : buffers[kWindowInit],
        .entries = entries,
        .lines = lines,
        .outputs = outputs,
        .channels = channels,
        .line_reaches = line_reaches,
        .rows = rows,
        .output_reaches = output_reaches,
        .carry = workspace_.at(carry_, launch, worker),
        .fresh_taps = fresh_taps_,
        .lookahead = lookahead_};
    if (!in_pieces_) return kernel_.run(pool_, tile);
    for (Index entry = entries.begin; entry < entries.end; ++entry) {
      for (Index l = lines.begin; l < lines.end; ++l) {
        for (Index o = outputs.begin; o < outputs.end; ++o) run_in_pieces(tile, entry, l, o);
      }
    }
  }

  // The inputs that output `o` reads along one axis.
  Reach reach(int axis, Index o) const {
    const Reads reads = pool_.axes[axis].reads(o);
    const Tally& tally = pool_.tallies[axis];
    const Index count =
        tally.taps == 1 ? 1 : tally.at(pool_.divide == Divide::operand ? reads.first : o);
    return {static_cast<std::int32_t>(reads.first), static_cast<std::int32_t>(reads.count),
            static_cast<float>(count)};
  }

  void list_lines(Range lines, Reach* reaches, std::int32_t* rows) const {
    const auto& [depth, height, width] = pool_.axes;
    std::int32_t listed = 0;
    Index d = lines.begin / height.output, h = lines.begin % height.output;
    for (Index left = lines.size(); left > 0; ++d, h = 0) {
      const Reach slices = reach(0, d);
      for (; h < height.output && left > 0; ++h, --left) {
        const Reach within = reach(1, h);
        *reaches++ = {listed, slices.count * within.count,
                      static_cast<float>(pool_.divisor * slices.divisor * within.divisor)};
        for (Index i = 0; i < slices.count; ++i) {
          const Index first = (slices.first + i * depth.step) * height.input + within.first;
          for (Index j = 0; j < within.count; ++j) {
            rows[listed++] = static_cast<std::int32_t>((first + j * height.step) * width.input);
          }
        }
      }
    }
  }

  // One output. A piece is part of a row, or several short rows.
  void run_in_pieces(PoolTile tile, Index entry, Index l, Index o) const {
    const Reach line = tile.line_reaches[l - tile.lines.begin];
    const Reach output = tile.output_reaches[o - tile.outputs.begin];
    Reach some_rows = line, some_taps = output;
    tile.entries = {entry, entry + 1}, tile.lines = {l, l + 1}, tile.outputs = {o, o + 1};
    tile.line_reaches = &some_rows, tile.output_reaches = &some_taps;
    if (line.count == 0 || output.count == 0) return kernel_.run(pool_, tile);

    const Index taps = piece_taps(output.count, piece_size_);
    const Index rows = std::max<Index>(piece_size_ / taps, 1);
    for (Index r = 0; r < line.count; r += rows) {
      some_rows.first = static_cast<std::int32_t>(line.first + r);
      some_rows.count = static_cast<std::int32_t>(std::min(rows, line.count - r));
      for (Index t = 0; t < output.count; t += taps, tile.first_piece = false) {
        some_taps.first = static_cast<std::int32_t>(output.first + t * pool_.width().step);
        some_taps.count = static_cast<std::int32_t>(std::min(taps, output.count - t));
        tile.last_piece = r + rows >= line.count && t + taps >= output.count;
        kernel_.run(pool_, tile);
      }
    }
  }

  Pool pool_;
  PoolKernel kernel_;
  bool lists_outputs_, in_pieces_;
  Cut entries_{1, 1}, lines_{1, 1}, outputs_{1, 1}, channels_{1, 1};
  Index piece_size_, fresh_taps_, lookahead_;
  Workspace workspace_;
  Slot<Listed> listed_;
  Slot<Reach> line_reaches_, output_reaches_;
  Slot<std::int32_t> rows_;
  Slot<float> carry_;
};

// Longer sums would lose accuracy in a kernel that adds their taps one after another.
constexpr Index kMostChainedTaps = 256;

bool is_large(const Pool& pool) {
  return rows_per_line(pool) * most_inputs(pool.width()) > kMostTapsAtOnce;
}

bool suits(const Pool& pool, LanesHold lanes_hold, int lanes) {
  const WindowAxis& width = pool.width();
  if (pool.pooling == Pooling::routed_sum &&
      (lanes_hold != LanesHold::channels || is_large(pool))) {
    return false;
  }
  if (lanes_hold == LanesHold::channels) return pool.channels >= lanes;
  if (pool.channels > 1 || pool.dtype != DType::float32) return false;
  if (lanes_hold == LanesHold::taps) return width.step == 1;
  if (rows_per_line(pool) * width.taps > kMostChainedTaps) return false;
  if (pool.divide == Divide::operand && pool.tallies[2].taps > 1) return false;
  if (width.base == 1) return width.stride <= kLongestVectorStride;
  return pool.pooling == Pooling::sum && width.base == 2 && width.stride == 1;
}

// The inputs that an output reads along an axis, on average, were there no padding.
double mean_inputs(const WindowAxis& axis) {
  return std::min<double>(static_cast<double>(axis.taps) / axis.base, axis.input);
}

// On the scale of the separable algorithm's estimates, which it is compared with.
double estimate_cycles(const Pool& pool, LanesHold lanes_hold, const PoolKernel& kernel) {
  // For one vector, in the order of Pooling: to fold a tap in, and to finish and store.
  constexpr double kTapCycles[] = {1.6, 2.4, 3.5, 3.2}, kFinishCycles[] = {4, 3, 7, 5};
  constexpr double kDivideCycles = 5, kOutputCycles = 15, kPieceCycles = 80;
  // To load and mask a tap of adjacent outputs, by their stride.
  constexpr double kSpacedLoadCycles[kLongestVectorStride] = {1.5, 2, 5, 3.5};
  const WindowAxis& width = pool.width();
  const double tap = kTapCycles[static_cast<int>(pool.pooling)];
  const bool divides = pool.pooling == Pooling::sum && pool.reciprocal == 0;
  const double finish = kFinishCycles[static_cast<int>(pool.pooling)] + divides * kDivideCycles;
  const double rows = mean_inputs(pool.axes[0]) * mean_inputs(pool.axes[1]);
  const double blocked_entries = static_cast<double>(round_up(pool.entries, kernel.block));

  double line = 0;
  if (lanes_hold == LanesHold::channels) {
    const double vectors = round_up(ceil_div(pool.channels, kernel.lanes), kernel.block);
    const double taps = rows * mean_inputs(width),
                 pieces = is_large(pool) ? taps / piece_size(pool) : 0;
    const double computed =
        pieces * kPieceCycles + vectors * ((1 + pieces) * finish + rows / 2 + taps * tap);
    double share = 1;  // of the outputs, which are not copies of a neighbour
    for (const WindowAxis& axis : pool.axes) {
      const bool spreads =
          pool.pooling == Pooling::sum && (axis.input == 1 || axis.taps == axis.base);
      if (spreads) share *= std::min(1.0, 1.0 * axis.input / axis.output);
    }
    line = static_cast<double>(pool.entries) * width.output *
           (kOutputCycles + share * computed + (1 - share) * vectors);
  } else if (lanes_hold == LanesHold::outputs) {
    const double load = width.base > 1 ? 3.5 : kSpacedLoadCycles[width.stride - 1];
    line = blocked_entries * ceil_div(width.output, kernel.lanes) *
           (kOutputCycles / 2 + finish + rows * width.taps * (tap + load));
  } else {
    const double vectors = ceil_div(most_inputs(width), kernel.lanes);
    line =
        blocked_entries * width.output * (kOutputCycles + 3 * finish + rows * (4 + vectors * tap));
  }
  const double elements = static_cast<double>(pool.entries) * pool.channels *
                          (pool.input_cells() + pool.output_cells());
  return line * pool.lines() + elements * element_size(pool.dtype) / kBytesPerCycle;
}

}  // namespace

std::vector<Plan> plan_direct(const Pool& pool, const Settings& settings) {
  if (rows_per_line(pool) > kMostRowsPerLine) return {};
  std::vector<Plan> plans;
  if (std::optional<Plan> spread = plan_spread(pool, settings)) plans.push_back(*spread);
  for (const LanesHold lanes_hold : {LanesHold::channels, LanesHold::outputs, LanesHold::taps}) {
    const PoolKernel kernel = pool_kernel(settings.isa, pool, lanes_hold);
    if (!suits(pool, lanes_hold, kernel.lanes)) continue;
    const double cycles = estimate_cycles(pool, lanes_hold, kernel);
    const std::string name =
        std::array{"channels", "outputs", "taps"}[static_cast<int>(lanes_hold)];
    const auto add = [&](int workers, Index least_tasks, bool large, const std::string& variant) {
      const Direct direct(pool, lanes_hold, kernel, settings.caches, workers, least_tasks,
                          large && lanes_hold == LanesHold::channels);
      const double share = 1.0 / std::min<Index>(workers, direct.tasks());
      plans.push_back({"direct", variant, "", cycles * share / kCyclesPerSecond,
                       direct.workspace_bytes(), direct});
    };
    const int workers = useful_workers(cycles, settings.threads);
    add(workers, workers > 1 ? kTasksPerWorker * workers : 1, is_large(pool), name);
    if (!settings.every_variant) continue;
    add(settings.threads, kTasksPerWorker * settings.threads, pool.pooling != Pooling::routed_sum,
        name + " finely cut");
  }
  return plans;
}

}  // namespace dilconv::cpu::window
