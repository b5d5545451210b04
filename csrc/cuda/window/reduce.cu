// Window reductions, in stages that pass working elements through the workspace.
//
// A stage sees its source as (outer, up to three adjacent axes, inner), with one thread per output.
// A small window takes one stage, and a larger one a stage per axis. A long axis reads two block
// prefixes and suffixes per output or, where windows hardly overlap, gives each output a warp.
// While they are reduced, indices are offsets in the operand. Offsets have type I: 32 bits where
// they fit. Common pools take the faster kernel of pool.cu instead.
#include "cuda/window/access.cuh"
#include "cuda/window/axes.cuh"
#include "cuda/window/backend.h"
#include "cuda/window/pool.h"

namespace dilconv::cuda {
namespace window {
namespace {

constexpr int kStageAxes = 3;

// The divisor of the element at an offset.
template <class I>
struct Averaging {
  bool used = false;
  double factor = 1;
  int count = 0;  // of the axes along which it varies
  Counter<I> counters[kStageAxes];
  Radix<I> pitch[kStageAxes], size[kStageAxes];

  template <class Work>
  DILCONV_DEVICE Work apply(Work value, I at) const {
    if constexpr (std::is_floating_point_v<Work>) {
      if (!used) return value;
      Work divisor = static_cast<Work>(factor);
      DILCONV_NO_UNROLL
      for (int a = 0; a < count; ++a)
        divisor *= Work(counters[a].at(size[a].remainder(pitch[a].quotient(at))));
      value /= divisor;
    }
    return value;
  }
};

// The operand or the result; without `is_tensor`, working elements.
template <class I>
struct Buffer {
  void* data = nullptr;
  bool is_tensor = false;
  DType dtype = DType::float32;
  Averaging<I> divisor;
};

template <class Work>
constexpr bool kLocated = !std::is_arithmetic_v<Work>;

template <class Work, class I>
DILCONV_DEVICE Work fetch(const Buffer<I>& source, I at) {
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

  Index outputs() const { return outer * axes[0].output * axes[1].output * axes[2].output * inner; }
  // The rows of a block. One longer than the axis is never whole, so any such length will do.
  Index block_rows() const {
    return std::min(axes[2].most_reads(), axes[2].input / axes[2].step + 2);
  }
  Index blocks_per_line() const { return ceil_div(axes[2].input, block_rows() * axes[2].step); }
  Index block_columns() const { return outer * blocks_per_line() * axes[2].step * inner; }
  Index block_elements() const { return 2 * outer * axes[2].input * inner; }
  // No offset or thread number of the stage is larger.
  double reach() const {
    const double spans = blocks ? 2.0 * block_columns() * block_rows() : 0;
    return std::max(1.0 * outputs() * team, spans);
  }
};

// One thread per column of a block writes (outer, suffixes then prefixes, inner).
template <class Work, class Op, class I>
struct ScanBlocks {
  static constexpr int kThreads = kBlockThreads;
  I columns, block_rows, size;
  Radix<I> width, blocks_per_line;
  Buffer<I> source;
  Work* target;

  ScanBlocks(const Stage& stage, const Buffer<I>& from, Work* to)
      : columns(static_cast<I>(stage.block_columns())),
        block_rows(static_cast<I>(stage.block_rows())),
        size(static_cast<I>(stage.axes[2].input * stage.inner)),
        width(stage.axes[2].step * stage.inner),
        blocks_per_line(stage.blocks_per_line()),
        source(from),
        target(to) {}

  DILCONV_DEVICE void operator()(Index block) const {
    I line = static_cast<I>(item_index(block));
    if (line >= columns) return;
    I first = width.peel(line);
    first += blocks_per_line.peel(line) * block_rows * width.value();
    const I rows = std::min(width.quotient(size - first + width.value() - 1), block_rows);
    const Work identity = Op::template identity<Work>();
    Work prefix = identity, suffix = identity;
    DILCONV_NO_UNROLL
    for (I r = 0; r < rows; ++r) {
      const I down = first + r * width.value(), up = first + (rows - 1 - r) * width.value();
      prefix = Op::combine(prefix, fetch<Work>(source, line * size + down));
      suffix = Op::combine(suffix, fetch<Work>(source, line * size + up));
      target[2 * line * size + up] = suffix;
      target[(2 * line + 1) * size + down] = r + 1 == block_rows ? identity : prefix;
    }
  }
};

// A Stage, as Fold reads it.
template <class I>
struct Windows {
  I outputs;
  Radix<I> inner;
  Reader<I> axes[kStageAxes];
  WindowAxis last;
  bool blocks;
  int team;

  explicit Windows(const Stage& s)
      : outputs(static_cast<I>(s.outputs())),
        inner(s.inner),
        axes{Reader<I>(s.axes[0]), Reader<I>(s.axes[1]), Reader<I>(s.axes[2])},
        last(s.axes[2]),
        blocks(s.blocks),
        team(s.team) {}
};

template <class Work, class Op, class I>
struct Fold {
  static constexpr int kThreads = kBlockThreads;
  Windows<I> stage;
  Buffer<I> source, target;
  void* init;
  Index* indices;
  Radix<I> indexed_channels, indexed_cells;

  DILCONV_DEVICE void operator()(Index block) const {
    const I thread = static_cast<I>(item_index(block));
    const I at = stage.team == 1 ? thread : thread / kWarp;
    if (at >= stage.outputs) return;
    const int member = stage.team == 1 ? 0 : thread_index() % kWarp;
    const Reader<I>* axes = stage.axes;
    I outer = at, length = axes[2].input, distance = axes[2].step.value();
    const I column = stage.inner.peel(outer);
    Progression<I> xs = axes[2].reads(axes[2].output.peel(outer));
    const Progression<I> ys = axes[1].reads(axes[1].output.peel(outer));
    const Progression<I> zs = axes[0].reads(axes[0].output.peel(outer));
    if (stage.blocks) {
      Index apart;
      const Reads ends = stage.last.block_reads({xs.first, xs.count}, length, apart);
      xs = {static_cast<I>(ends.first), static_cast<I>(ends.count)};
      distance = static_cast<I>(apart);
      length *= 2;
    }

    Work total = Op::template identity<Work>();
    DILCONV_NO_UNROLL
    for (I z = 0; z < zs.count && ys.count > 0 && xs.count > 0; ++z) {
      const I plane = outer * axes[0].input + zs.first + z * axes[0].step.value();
      DILCONV_NO_UNROLL
      for (I y = 0; y < ys.count; ++y) {
        const I row =
            (plane * axes[1].input + ys.first + y * axes[1].step.value()) * length + xs.first;
        DILCONV_NO_UNROLL
        for (I x = member; x < xs.count; x += stage.team) {
          const I offset = (row + x * distance) * stage.inner.value() + column;
          total = Op::combine(total, fetch<Work>(source, offset));
        }
      }
    }
    for (int gap = stage.team / 2; gap > 0; gap /= 2) {
      total = Op::combine(total, shuffle(total, member ^ gap));
    }
    if (member == 0) finish(at, total);
  }

  DILCONV_DEVICE void finish(I at, Work total) const {
    if (!target.is_tensor) {
      static_cast<Work*>(target.data)[at] = total;
    } else if constexpr (kLocated<Work>) {
      total = Op::combine(Work{start<decltype(Work::value)>(), -1}, total);
      write(target.data, target.dtype, at, total.value);
      const I offset = static_cast<I>(total.index);
      indices[at] = offset < 0 ? -1 : indexed_cells.remainder(indexed_channels.quotient(offset));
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

// All but the first force on any problem what it would choose only for some, so tests reach it.
enum class Method { cheapest, blocks, warps, wide };

std::vector<Stage> find_stages(const WindowProblem& problem, Method method) {
  std::vector<Index> sizes;
  for (const WindowAxis& axis : problem.axes) sizes.push_back(axis.input);
  std::vector<int> order = problem.pass_order();
  if (order.empty()) order.push_back(0);
  const bool forces_axes = method == Method::blocks || method == Method::warps;
  std::vector<Stage> stages;
  for (auto next = order.begin(); next != order.end();) {
    int first = *next, last = *next++;
    Index reads = problem.axes[first].most_reads();
    while (!forces_axes && next != order.end() && last - first + 1 < kStageAxes &&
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
    const bool is_long = !forces_axes && reads > kMostFusedReads;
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

template <class I>
Buffer<I> tensor_buffer(const WindowProblem& problem, Divide side) {
  Buffer<I> buffer{nullptr, true, problem.dtype, {}};
  if (problem.divide != side) return buffer;
  Averaging<I>& divisor = buffer.divisor;
  divisor.used = true;
  divisor.factor = problem.divisor;
  Index pitch = 1;
  for (std::size_t a = problem.axes.size(); a-- > 0;) {
    const Tally& tally = problem.tallies[a];
    const Index size = side == Divide::operand ? problem.axes[a].input : problem.axes[a].output;
    if (is_constant(tally, size)) {
      divisor.factor *= static_cast<double>(tally.taps);
    } else {
      divisor.counters[divisor.count] = Counter<I>(tally);
      divisor.pitch[divisor.count] = Radix<I>(pitch);
      divisor.size[divisor.count++] = Radix<I>(size);
    }
    pitch *= size;
  }
  return buffer;
}

template <class Work, class Op, class I>
Plan plan_stages(const WindowProblem& problem, const std::vector<Stage>& stages) {
  // The workspace holds the results of even stages, of odd stages, and prefixes and suffixes.
  Index sizes[3] = {};
  double traffic = 0;
  for (std::size_t s = 0; s < stages.size(); ++s) {
    const Stage& stage = stages[s];
    if (s + 1 < stages.size()) sizes[s % 2] = std::max(sizes[s % 2], stage.outputs());
    if (stage.blocks) sizes[2] = std::max(sizes[2], stage.block_elements());
    traffic += 2.0 * stage.outputs() * sizeof(Work);
  }
  Plan plan;
  plan.algorithm = "separable";
  plan.cost = traffic / kBytesPerSecond;
  plan.workspace = (sizes[0] + sizes[1] + sizes[2]) * sizeof(Work);
  plan.run = [stages, even = sizes[0], odd = sizes[1], indexing = problem.indexing,
              operand = tensor_buffer<I>(problem, Divide::operand),
              result = tensor_buffer<I>(problem, Divide::result)](const Buffers& buffers,
                                                                  const Launch& where) {
    Work* workspace = static_cast<Work*>(where.workspace);
    Buffer<I> source = operand;
    source.data = buffers[kWindowOperand];
    for (std::size_t s = 0; s < stages.size(); ++s) {
      const Stage& stage = stages[s];
      if (stage.blocks) {
        launch_items(ScanBlocks<Work, Op, I>{stage, source, workspace + even + odd},
                     stage.block_columns(), where.stream);
        source = {};
        source.data = workspace + even + odd;
      }
      Buffer<I> target = s + 1 == stages.size() ? result : Buffer<I>{};
      target.data = target.is_tensor ? buffers[kWindowResult] : workspace + s % 2 * even;
      launch_items(Fold<Work, Op, I>{Windows<I>(stage), source, target, buffers[kWindowInit],
                                     static_cast<Index*>(buffers[kWindowIndices]),
                                     Radix<I>(indexing.channels), Radix<I>(indexing.cells)},
                   stage.outputs() * stage.team, where.stream);
      source = target;
    }
  };
  return plan;
}

template <class Work, class Op>
Plan make_plan(const WindowProblem& problem, Method method) {
  const std::vector<Stage> stages = find_stages(problem, method);
  const bool fits = method != Method::wide && fits_int(problem) &&
                    std::ranges::max(stages, {}, &Stage::reach).reach() < kMostElements;
  Plan plan = fits ? plan_stages<Work, Op, int>(problem, stages)
                   : plan_stages<Work, Op, Index>(problem, stages);
  plan.variant = std::array{"", "blocks", "warps", "64-bit"}[static_cast<int>(method)];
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
  for (const Method method : {Method::cheapest, Method::blocks, Method::warps, Method::wide}) {
    plans.push_back(window::with_working_type(problem.dtype, [&](auto work) {
      return window::plan_reducer<decltype(work)>(problem, method);
    }));
    if (!settings.every_variant) break;
  }
  if (std::optional<Plan> pool = window::plan_pool(problem)) {
    if (problem.with_indices) {
      pool->workspace = plans[0].workspace;
      pool->run = [fast = pool->run, general = plans[0].run](const Buffers& buffers,
                                                             const Launch& where) {
        (buffers[kWindowInit] ? general : fast)(buffers, where);
      };
    }
    if (!settings.every_variant) plans.clear();
    plans.insert(plans.begin(), *pool);
  }
  return plans;
}

}  // namespace dilconv::cuda
