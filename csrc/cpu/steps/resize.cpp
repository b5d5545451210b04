// Resizing, and looking rows up.
//
// A task makes some rows of one slice. It first resizes, along the row, each row of the source that
// those need, and then sums whole rows of that. So an upsampling does its irregular work on few
// rows.
#include <cmath>
#include <cstring>
#include <memory>
#include <ranges>
#include <span>
#include <stdexcept>
#include <utility>

#include "cpu/conv/blocking.h"
#include "cpu/steps/steps.h"

namespace dilconv::cpu {
namespace {

constexpr Index kTaskValues = 65536;

// Torch's kernel of four taps, at this distance.
float cubic_weight(float x) {
  constexpr float kSharpness = -0.75f;
  return x <= 1 ? ((kSharpness + 2) * x - (kSharpness + 3)) * x * x + 1
                : ((kSharpness * x - 5 * kSharpness) * x + 8 * kSharpness) * x - 4 * kSharpness;
}

// The cells that some results read.
Range reach_of(const ResizeAxis& axis, Range results) {
  if (axis.starts[results.begin] == axis.starts[results.end]) return {};
  return {axis.taps[axis.starts[results.begin]].offset,
          axis.taps[axis.starts[results.end] - 1].offset + 1};
}

// Whether each result is one cell as it is.
bool only_picks(const ResizeAxis& axis) {
  return std::ranges::equal(axis.starts, std::views::iota(Index{0}, axis.results() + 1)) &&
         std::ranges::all_of(axis.taps, [](const Tap& tap) { return tap.weight == 1; });
}

Index longest_reach(const ResizeAxis& axis, const Chunks& parts) {
  Index longest = 0;
  for (Index i = 0; i < parts.count; ++i)
    longest = std::max(longest, reach_of(axis, parts[i]).size());
  return longest;
}

class Resize {
 public:
  Resize(ResizeProblem given, const Settings& settings, int workers)
      : problem_(std::move(given)), kernels_(step_kernels_for(settings.isa)) {
    auto& [z, y, x] = problem_.axes;
    width_ = problem_.channels_last ? problem_.channels : 1;
    planes_ = problem_.channels / width_;
    const Index row = x.results() * width_;
    // Rows that each read one row of the source are resized straight into the result.
    direct_ = only_picks(z) && only_picks(y) && reach_of(y, {0, y.results()}).size() >= y.results();
    // Rows that keep their length are summed where they lie.
    in_place_ =
        only_picks(x) && problem_.source.spatial[2] == width_ &&
        std::ranges::equal(x.taps, std::views::iota(Index{0}, x.results()), {}, &Tap::offset);
    columns_ = Chunks(x.results(), std::max<Index>(kTaskValues / 8 / width_, 1), 1);
    const Index all = problem_.batch * planes_ * z.results() * y.results() * columns_.count;
    const Index most =
        std::min(kTaskValues / std::min(row, kTaskValues / 8), ceil_div(all, 2 * workers));
    rows_ = Chunks(y.results(), std::max<Index>(most, 1), 1);
    pitch_ = columns_.width * width_;
    const Index slices = longest_reach(z, Chunks(z.results(), 1, 1));
    staged_rows_ = slices * longest_reach(y, rows_);
    for (Tap& tap : x.taps) tap.offset *= problem_.source.spatial[2];
  }

  Index tasks() const {
    return problem_.batch * planes_ * problem_.axes[0].results() * rows_.count * columns_.count;
  }
  // The staged rows, then the taps of a result's row, of which there are at most 16 to a staged
  // row.
  Index scratch() const {
    return direct_ ? 0 : staged_size() + (staged_rows_ + 16) * sizeof(Tap) / sizeof(float);
  }

  void operator()(const Buffers& buffers, Index task, float* scratch) const {
    const auto& [z, y, x] = problem_.axes;
    const Strides &from = problem_.source, &to = problem_.result;
    const auto take = [&task](Index count) { return std::exchange(task, task / count) % count; };
    const Range columns = columns_[take(columns_.count)], rows = rows_[take(rows_.count)];
    const Index slice = take(z.results()), plane = take(planes_);
    const float* const source =
        static_cast<const float*>(buffers[0]) + task * from.batch + plane * from.channel;
    float* const result = static_cast<float*>(buffers[1]) + task * to.batch + plane * to.channel +
                          slice * to.spatial[0] + columns.begin * to.spatial[2];
    const auto along_row = [&](Index depth, Index height, float* target, Index step) {
      kernels_.weigh({source + depth * from.spatial[0] + height * from.spatial[1], target,
                      x.taps.data(), x.starts.data() + columns.begin, columns.size(), step,
                      width_});
    };
    const Range depths = reach_of(z, {slice, slice + 1}), heights = reach_of(y, rows);
    if (direct_) {
      for (Index r = rows.begin; r < rows.end; ++r) {
        along_row(depths.begin, y.taps[r].offset, result + r * to.spatial[1], to.spatial[2]);
      }
      return;
    }
    const auto staged = [&](Index depth, Index height) {
      if (in_place_) return depth * from.spatial[0] + height * from.spatial[1];
      return ((depth - depths.begin) * heights.size() + height - heights.begin) * pitch_;
    };
    const float* const summed = in_place_ ? source + columns.begin * width_ : scratch;
    for (Index depth = depths.begin; depth < depths.end && !in_place_; ++depth) {
      for (Index height = heights.begin; height < heights.end; ++height) {
        along_row(depth, height, scratch + staged(depth, height), width_);
      }
    }
    Tap* const taps = reinterpret_cast<Tap*>(scratch + staged_size());
    for (Index r = rows.begin; r < rows.end; ++r) {
      Index starts[2] = {};
      for (Index i = z.starts[slice]; i < z.starts[slice + 1]; ++i) {
        for (Index j = y.starts[r]; j < y.starts[r + 1]; ++j) {
          taps[starts[1]++] = {staged(z.taps[i].offset, y.taps[j].offset),
                               z.taps[i].weight * y.taps[j].weight};
        }
      }
      // Cells that touch in the result are one run.
      const Index runs = to.spatial[2] == width_ ? 1 : columns.size(),
                  length = columns.size() * width_ / runs;
      for (Index i = 0; i < runs; ++i) {
        kernels_.weigh({summed + i * length, result + r * to.spatial[1] + i * to.spatial[2], taps,
                        starts, 1, 0, length});
      }
    }
  }

 private:
  Index staged_size() const { return in_place_ ? 0 : round_up(staged_rows_ * pitch_, 16); }

  ResizeProblem problem_;
  const StepKernels& kernels_;
  Index width_, planes_, pitch_, staged_rows_;
  bool direct_, in_place_;
  Chunks columns_, rows_;
};

}  // namespace

ResizeAxis ResizeAxis::transposed(Index cells) const {
  std::vector<std::vector<Tap>> readers(cells);
  for (Index i = 0; i < results(); ++i) {
    for (const Tap& tap : std::span(taps).subspan(starts[i], starts[i + 1] - starts[i])) {
      std::vector<Tap>& own = readers[tap.offset];
      if (own.empty() || own.back().offset != i) own.push_back({i, 0});
      own.back().weight += tap.weight;
    }
  }
  ResizeAxis axis;
  for (const std::vector<Tap>& own : readers) {
    axis.taps.insert(axis.taps.end(), own.begin(), own.end());
    axis.starts.push_back(axis.taps.size());
  }
  return axis;
}

// Positions are worked out in float, as torch's are.
ResizeAxis resize_axis(Resizing mode, Index cells, Index results, double factor,
                       bool align_corners) {
  const float scale = align_corners
                          ? (results > 1 ? static_cast<float>(cells - 1) / (results - 1) : 0)
                      : factor > 0 ? static_cast<float>(1 / factor)
                                   : static_cast<float>(cells) / results;
  ResizeAxis axis;
  const auto add = [&](double cell, float weight) {
    axis.taps.push_back({static_cast<Index>(std::clamp<double>(cell, 0, cells - 1)), weight});
  };
  for (Index i = 0; i < results; ++i) {
    const float place = align_corners ? scale * i : std::fma(scale, i + 0.5f, -0.5f);
    if (mode == Resizing::average) {
      const Range some{i * cells / results, ceil_div((i + 1) * cells, results)};
      for (Index cell = some.begin; cell < some.end; ++cell) add(cell, 1.0f / some.size());
    } else if (cells == results) {
      add(i, 1);
    } else if (mode == Resizing::nearest) {
      add(std::floor(scale * i), 1);
    } else if (mode == Resizing::nearest_exact) {
      add(std::floor(static_cast<float>((i + 0.5) * scale)), 1);
    } else if (mode == Resizing::linear) {
      const float left = std::min<float>(std::floor(std::max(place, 0.0f)), cells - 1);
      const float right_share = std::clamp(place - left, 0.0f, 1.0f);
      add(left, 1 - right_share);
      add(left + 1.0, right_share);
    } else {
      const float left = std::floor(place), past = place - left;
      for (int t = -1; t <= 2; ++t) add(1.0 * left + t, cubic_weight(std::abs(past - t)));
    }
    axis.starts.push_back(axis.taps.size());
  }
  return axis;
}

Plan plan_resize(ResizeProblem problem, const Settings& settings) {
  double values = 1.0 * problem.batch * problem.channels;
  for (const ResizeAxis& axis : problem.axes)
    values *= std::max<double>(axis.results(), axis.taps.size() / 2.0);
  const int workers = workers_to_move(values, settings);
  const auto resize = std::make_shared<const Resize>(std::move(problem), settings, workers);
  return plan_tasks("resize", workers, resize->tasks(), resize->scratch(),
                    [resize](const Buffers& buffers, Index task, float* scratch) {
                      (*resize)(buffers, task, scratch);
                    });
}

Plan plan_lookup(Index rows, Index width, Index indices, bool wraps, const Settings& settings) {
  const Chunks parts(indices, std::max<Index>(kTaskValues / 4 / width, 1), 1);
  Plan plan = plan_tasks("lookup", workers_to_move(1.0 * indices * width, settings), parts.count, 0,
                         [=](const Buffers& buffers, Index task, float*) {
                           for (Index i = parts[task].begin; i < parts[task].end; ++i) {
                             const Index given = static_cast<const Index*>(buffers[1])[i];
                             const Index row = given < 0 ? given + rows : given;
                             std::memcpy(static_cast<float*>(buffers[2]) + i * width,
                                         static_cast<const float*>(buffers[0]) + row * width,
                                         width * sizeof(float));
                           }
                         });
  plan.run = [=, run = std::move(plan.run)](const Buffers& buffers, const Launch& launch) {
    for (const Index row : std::span(static_cast<const Index*>(buffers[1]), indices)) {
      if (row >= (wraps ? -rows : 0) && row < rows) continue;
      throw std::out_of_range("index " + std::to_string(row) + " is out of range for a table of " +
                              std::to_string(rows) + " rows");
    }
    run(buffers, launch);
  };
  return plan;
}

}  // namespace dilconv::cpu
