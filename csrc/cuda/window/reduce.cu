// Window reductions, in stages that pass working elements through the workspace.
//
// A stage sees its source as (outer, up to three adjacent axes, inner), with one thread per output.
// A small window takes one stage, and a larger one a stage per axis. A long axis reads two block
// prefixes and suffixes per output or, where windows hardly overlap, gives each output a warp.
// While they are reduced, indices are offsets in the operand.
#include "cuda/window/access.cuh"
#include "cuda/window/backend.h"

namespace dilconv::cuda {
namespace window {
namespace {

constexpr int kStageAxes = 3;
constexpr Index kMostFusedReads = 32;

// The divisor of the element at an offset.
struct Averaging {
  bool used = false;
  double factor = 1;
  int count = 0;  // of the axes along which it varies
  Tally tallies[kStageAxes];
  Index pitch[kStageAxes] = {}, size[kStageAxes] = {};

  template <class Work>
  DILCONV_DEVICE Work apply(Work value, Index at) const {
    if constexpr (std::is_floating_point_v<Work>) {
      if (!used) return value;
      Work divisor = static_cast<Work>(factor);
      DILCONV_NO_UNROLL
      for (int a = 0; a < count; ++a) divisor *= Work(tallies[a].at(at / pitch[a] % size[a]));
      value /= divisor;
    }
    return value;
  }
};

// The operand or the result; without `is_tensor`, working elements.
struct Buffer {
  void* data = nullptr;
  bool is_tensor = false;
  DType dtype = DType::float32;
  Averaging divisor;
};

template <class Work>
constexpr bool kLocated = !std::is_arithmetic_v<Work>;

template <class Work>
DILCONV_DEVICE Work fetch(const Buffer& source, Index at) {
  if (!source.is_tensor) return static_cast<const Work*>(source.data)[at];
  if constexpr (kLocated<Work>) {
    return {read<decltype(Work::value)>(source.data, source.dtype, at), at};
  } else {
    return source.divisor.apply(read<Work>(source.data, source.dtype, at), at);
  }
}

struct Stage {
  Index outer = 1, inner = 1;
  WindowAxis axes[kStageAxes];
  // These two act on the last axis, and the others are then trivial.
  bool blocks = false;
  int team = 1;  // threads per output

  DILCONV_HOST_DEVICE Index outputs() const {
    return outer * axes[0].output * axes[1].output * axes[2].output * inner;
  }
  // The rows of a block. One longer than the axis is never whole, so any such length will do.
  DILCONV_HOST_DEVICE Index block_rows() const {
    const Index enough = axes[2].input / axes[2].step + 2;
    return axes[2].most_reads() < enough ? axes[2].most_reads() : enough;
  }
  DILCONV_HOST_DEVICE Index blocks_per_line() const {
    return ceil_div(axes[2].input, block_rows() * axes[2].step);
  }
  DILCONV_HOST_DEVICE Index block_columns() const {
    return outer * blocks_per_line() * axes[2].step * inner;
  }
};

// One thread per column of a block writes (outer, suffixes then prefixes, inner).
template <class Work, class Op>
struct ScanBlocks {
  static constexpr int kThreads = kBlockThreads;
  Stage stage;
  Buffer source;
  Work* target;

  DILCONV_DEVICE void operator()(Index block) const {
    Index line = item_index(block);
    if (line >= stage.block_columns()) return;
    const WindowAxis& axis = stage.axes[2];
    const Index width = axis.step * stage.inner, size = axis.input * stage.inner;
    Index first = split(line, width);
    first += split(line, stage.blocks_per_line()) * stage.block_rows() * width;
    const Index left = ceil_div(size - first, width);
    const Index rows = left < stage.block_rows() ? left : stage.block_rows();
    const Work identity = Op::template identity<Work>();
    Work prefix = identity, suffix = identity;
    DILCONV_NO_UNROLL
    for (Index r = 0; r < rows; ++r) {
      const Index down = first + r * width, up = first + (rows - 1 - r) * width;
      prefix = Op::combine(prefix, fetch<Work>(source, line * size + down));
      suffix = Op::combine(suffix, fetch<Work>(source, line * size + up));
      target[2 * line * size + up] = suffix;
      target[(2 * line + 1) * size + down] = r + 1 == stage.block_rows() ? identity : prefix;
    }
  }
};

template <class Work, class Op>
struct Fold {
  static constexpr int kThreads = kBlockThreads;
  Stage stage;
  Buffer source, target;
  void* init;
  Index* indices;
  Indexing indexing;

  DILCONV_DEVICE void operator()(Index block) const {
    const Index thread = item_index(block), at = stage.team == 1 ? thread : thread / kWarp;
    if (at >= stage.outputs()) return;
    const int member = stage.team == 1 ? 0 : thread_index() % kWarp;
    const WindowAxis* axes = stage.axes;
    Index outer = at, length = axes[2].input, distance = axes[2].step;
    const Index column = split(outer, stage.inner);
    Reads xs = axes[2].reads(split(outer, axes[2].output));
    const Reads ys = axes[1].reads(split(outer, axes[1].output));
    const Reads zs = axes[0].reads(split(outer, axes[0].output));
    if (stage.blocks) {
      xs = axes[2].block_reads(xs, length, distance);
      length *= 2;
    }

    Work total = Op::template identity<Work>();
    DILCONV_NO_UNROLL
    for (Index z = 0; z < zs.count; ++z) {
      const Index plane = outer * axes[0].input + zs.first + z * axes[0].step;
      DILCONV_NO_UNROLL
      for (Index y = 0; y < ys.count; ++y) {
        const Index row = (plane * axes[1].input + ys.first + y * axes[1].step) * length + xs.first;
        DILCONV_NO_UNROLL
        for (Index x = member; x < xs.count; x += stage.team) {
          total =
              Op::combine(total, fetch<Work>(source, (row + x * distance) * stage.inner + column));
        }
      }
    }
    for (int gap = stage.team / 2; gap > 0; gap /= 2) {
      total = Op::combine(total, shuffle(total, member ^ gap));
    }
    if (member == 0) finish(at, total);
  }

  DILCONV_DEVICE void finish(Index at, Work total) const {
    if (!target.is_tensor) {
      static_cast<Work*>(target.data)[at] = total;
    } else if constexpr (kLocated<Work>) {
      total = Op::combine(Work{start<decltype(Work::value)>(), -1}, total);
      write(target.data, target.dtype, at, total.value);
      indices[at] = total.index < 0 ? -1 : total.index / indexing.channels % indexing.cells;
    } else {
      write(target.data, target.dtype, at,
            Op::combine(start<Work>(), target.divisor.apply(total, at)));
    }
  }

  // The initial value, or the identity within the stored type's range.
  template <class Value>
  DILCONV_DEVICE Value start() const {
    if (init) return read<Value>(init, target.dtype, 0);
    return with_stored_type<Value>(nullptr, target.dtype, [](auto* pointer) {
      using Stored = std::remove_pointer_t<decltype(pointer)>;
      using Bounded = std::conditional_t<std::is_integral_v<Stored>, Stored, Value>;
      if constexpr (kLocated<Work>) {
        return Value(Op::template identity<Located<Bounded>>().value);
      } else {
        return Value(Op::template identity<Bounded>());
      }
    });
  }
};

enum class Method { cheapest, blocks, warps };

std::vector<Stage> find_stages(const WindowProblem& problem, Method method) {
  std::vector<Index> sizes;
  for (const WindowAxis& axis : problem.axes) sizes.push_back(axis.input);
  std::vector<int> order = problem.pass_order();
  if (order.empty()) order.push_back(0);
  std::vector<Stage> stages;
  for (auto next = order.begin(); next != order.end();) {
    int first = *next, last = *next++;
    Index reads = problem.axes[first].most_reads();
    while (method == Method::cheapest && next != order.end() && last - first + 1 < kStageAxes &&
           (*next == first - 1 || *next == last + 1) &&
           problem.axes[*next].most_reads() <= kMostFusedReads / reads) {
      reads *= problem.axes[*next].most_reads();
      first = std::min(first, *next);
      last = std::max(last, *next++);
    }
    Stage stage;
    for (int a = 0; a < static_cast<int>(sizes.size()); ++a) {
      if (a < first || a > last) {
        (a < first ? stage.outer : stage.inner) *= sizes[a];
      } else {
        stage.axes[kStageAxes - 1 - (last - a)] = problem.axes[a];
        sizes[a] = problem.axes[a].output;
      }
    }
    const WindowAxis& axis = stage.axes[2];
    const bool is_long = method == Method::cheapest && reads > kMostFusedReads;
    const bool overlaps = static_cast<double>(axis.output) * std::min(reads, axis.input) >
                          8.0 * (axis.input + axis.output);
    stage.blocks = axis.step < axis.input && (method == Method::blocks || (is_long && overlaps));
    if (method == Method::warps || (is_long && !stage.blocks && stage.inner < kWarp)) {
      stage.team = kWarp;
    }
    stages.push_back(stage);
  }
  return stages;
}

Buffer tensor_buffer(const WindowProblem& problem, Divide side) {
  Buffer buffer{nullptr, true, problem.dtype, {}};
  if (problem.divide != side) return buffer;
  Averaging& divisor = buffer.divisor;
  divisor.used = true;
  divisor.factor = problem.divisor;
  Index pitch = 1;
  for (std::size_t a = problem.axes.size(); a-- > 0;) {
    const Tally& tally = problem.tallies[a];
    const Index size = side == Divide::operand ? problem.axes[a].input : problem.axes[a].output;
    if (tally.at(0) == tally.taps && tally.at(size - 1) == tally.taps) {
      divisor.factor *= static_cast<double>(tally.taps);
    } else {
      divisor.tallies[divisor.count] = tally;
      divisor.pitch[divisor.count] = pitch;
      divisor.size[divisor.count++] = size;
    }
    pitch *= size;
  }
  return buffer;
}

template <class Work, class Op>
Plan make_plan(const WindowProblem& problem, Method method) {
  const std::vector<Stage> stages = find_stages(problem, method);
  // The workspace holds the results of even stages, of odd stages, and prefixes and suffixes.
  Index sizes[3] = {};
  double traffic = 0;
  for (std::size_t s = 0; s < stages.size(); ++s) {
    const Stage& stage = stages[s];
    if (s + 1 < stages.size()) sizes[s % 2] = std::max(sizes[s % 2], stage.outputs());
    if (stage.blocks)
      sizes[2] = std::max(sizes[2], 2 * stage.outer * stage.axes[2].input * stage.inner);
    traffic += 2.0 * stage.outputs() * sizeof(Work);
  }
  Plan plan;
  plan.algorithm = "separable";
  plan.variant = method == Method::blocks ? "blocks" : method == Method::warps ? "warps" : "";
  plan.cost = traffic / kBytesPerSecond;
  plan.workspace = (sizes[0] + sizes[1] + sizes[2]) * sizeof(Work);
  plan.run = [stages, even = sizes[0], odd = sizes[1], indexing = problem.indexing,
              operand = tensor_buffer(problem, Divide::operand),
              result = tensor_buffer(problem, Divide::result)](const Buffers& buffers,
                                                               const Launch& where) {
    Work* workspace = static_cast<Work*>(where.workspace);
    Buffer source = operand;
    source.data = buffers[kWindowOperand];
    for (std::size_t s = 0; s < stages.size(); ++s) {
      const Stage& stage = stages[s];
      if (stage.blocks) {
        launch_items(ScanBlocks<Work, Op>{stage, source, workspace + even + odd},
                     stage.block_columns(), where.stream);
        source = {};
        source.data = workspace + even + odd;
      }
      Buffer target = s + 1 == stages.size() ? result : Buffer{};
      target.data = target.is_tensor ? buffers[kWindowResult] : workspace + s % 2 * even;
      launch_items(Fold<Work, Op>{stage, source, target, buffers[kWindowInit],
                                  static_cast<Index*>(buffers[kWindowIndices]), indexing},
                   stage.outputs() * stage.team, where.stream);
      source = target;
    }
  };
  return plan;
}

template <class Work, bool kLargest>
Plan plan_extreme(const WindowProblem& problem, Method method) {
  using Ordered = std::conditional_t<std::is_integral_v<Work>, std::int64_t, Work>;
  return problem.with_indices
             ? make_plan<Located<Ordered>, LocatedExtreme<kLargest>>(problem, method)
             : make_plan<Ordered, Extreme<kLargest>>(problem, method);
}

template <class Work>
Plan plan_reducer(const WindowProblem& problem, Method method) {
  if (problem.reducer == Reducer::max) return plan_extreme<Work, true>(problem, method);
  if (problem.reducer == Reducer::min) return plan_extreme<Work, false>(problem, method);
  if constexpr (std::is_integral_v<Work>) {
    if (problem.reducer == Reducer::all) return make_plan<Work, All>(problem, method);
    if (problem.reducer == Reducer::any) return make_plan<Work, Any>(problem, method);
  }
  return problem.reducer == Reducer::sum ? make_plan<Work, Sum>(problem, method)
                                         : make_plan<Work, Product>(problem, method);
}

}  // namespace
}  // namespace window

std::vector<Plan> plan_window(const WindowProblem& problem, const Settings& settings) {
  using window::Method;
  std::vector<Plan> plans;
  for (const Method method : {Method::cheapest, Method::blocks, Method::warps}) {
    plans.push_back(window::with_working_type(problem.dtype, [&](auto work) {
      return window::plan_reducer<decltype(work)>(problem, method);
    }));
    if (!settings.every_variant) break;
  }
  return plans;
}

}  // namespace dilconv::cuda
