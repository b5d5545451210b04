// Tensors are (outer, three axes, inner), with 32-bit offsets. A thread finds one window and folds
// it in kCopies planes, or columns, at once: they share all of the index arithmetic, and their
// loads are in flight together. Lanes run along memory.
#include "cuda/window/pool.h"

#include "cuda/window/access.cuh"
#include "cuda/window/axes.cuh"

namespace dilconv::cuda::window {
namespace {

constexpr int kPoolAxes = 3;
constexpr int kCopies = 8;

enum class Kind {
  max,
  located_max,  // takes no initial value
  mean,         // divides its results
  spread,       // a mean's gradient, or any sum: divides its operand
  scatter,      // a maximum's gradient: sums the elements whose index names the result's cell
};

struct PoolGrid {
  Reader<int> axes[kPoolAxes];
  Counter<int> counters[kPoolAxes];
  float divisor, weight;  // the part that is the same for all cells, and its reciprocal
  bool counts = false;
  int inner, input_cells, output_cells;
  // Threads take the first `planes` of outer and `columns` of inner. The copies divide up one.
  int planes;
  Divisor columns;
  bool copies_are_columns;
  Divisor copy_step;
  int last_copy;
  std::uint32_t source_pitch, target_pitch;  // from one copy to the next

  Index threads() const { return Index{planes} * output_cells * columns.value(); }
};

template <class T, Kind kKind>
struct Pool {
  static constexpr int kThreads = kBlockThreads;
  static constexpr bool kIsMax = kKind == Kind::max || kKind == Kind::located_max;
  static constexpr bool kSpaced = kKind == Kind::spread || kKind == Kind::scatter;

  PoolGrid grid;
  const T *operand, *init;
  T* result;
  Index* indices;

  struct Copy {
    const T* source;
    const Index* names;
    float total;
    int best;
  };

  DILCONV_DEVICE float count(int axis, int i) const {
    return static_cast<float>(grid.counters[axis].at(i));
  }

  DILCONV_DEVICE void take(Copy& copy, int cell, float weight, int output_cell) const {
    const std::uint32_t offset = cell * grid.inner;
    const float x = widen(load_scaled(copy.source, offset, sizeof(T)));
    if constexpr (kKind == Kind::scatter) {
      const Index name = load_scaled(copy.names, offset, sizeof(Index));
      if (name == output_cell) copy.total += x;
    } else if constexpr (kKind == Kind::max) {
      copy.total = larger(copy.total, x);
    } else if constexpr (kKind == Kind::located_max) {
      const bool better = (x > copy.total) | (x != x);
      copy.total = better ? x : copy.total;
      copy.best = better ? cell : copy.best;
    } else {
      copy.total += kKind == Kind::spread ? x * weight : x;
    }
  }

  // The window is not empty.
  DILCONV_DEVICE void fold(Copy (&copies)[kCopies], const Progression<int> (&reads)[kPoolAxes],
                           int output_cell) const {
    // Calls body(cell so far, weight so far) for each read of an axis.
    const auto each = [&](int a, int cell, float weight, auto body) {
      int i = reads[a].first, left = reads[a].count;
      DILCONV_NO_UNROLL
      do {
        const bool counts = kKind == Kind::spread && grid.counts;
        body(cell * grid.axes[a].input + i, counts ? weight * reciprocal(count(a, i)) : weight);
        i += grid.axes[a].step.value();
      } while (--left > 0);
    };
    each(0, 0, grid.weight, [&](int plane, float plane_weight) {
      each(1, plane, plane_weight, [&](int row, float row_weight) {
        each(2, row, row_weight, [&](int cell, float weight) {
          DILCONV_UNROLL
          for (Copy& copy : copies) take(copy, cell, weight, output_cell);
        });
      });
    });
  }

  DILCONV_DEVICE void operator()(Index block) const {
    int plane = static_cast<int>(block) * kThreads + thread_index();
    const int column = grid.columns.peel(plane), flat_cell = plane;
    Progression<int> reads[kPoolAxes];
    float divisor = grid.divisor;
    DILCONV_UNROLL
    for (int a = kPoolAxes - 1; a >= 0; --a) {
      const int o = grid.axes[a].output.peel(plane);
      reads[a] = grid.axes[a].template reads<kSpaced>(o);
      if (kKind == Kind::mean && grid.counts) divisor *= count(a, o);
    }
    if (plane >= grid.planes) return;
    const bool empty = (reads[0].count == 0) | (reads[1].count == 0) | (reads[2].count == 0);
    std::uint32_t first_cell = 0;
    DILCONV_UNROLL
    for (int a = 0; a < kPoolAxes; ++a)
      first_cell = first_cell * grid.axes[a].input + reads[a].first;

    const int last =
        grid.copy_step.quotient(grid.last_copy - (grid.copies_are_columns ? column : plane));
    const float start = kKind != Kind::located_max && init ? widen(*init) : kIsMax ? -INFINITY : 0;
    const std::uint32_t source = plane * grid.input_cells * grid.inner + column;
    Copy copies[kCopies];
    DILCONV_UNROLL
    for (int k = 0; k < kCopies; ++k) {
      // One that does not exist repeats the last.
      const std::uint32_t at = source + std::min(k, last) * grid.source_pitch;
      copies[k] = {operand + at, kKind == Kind::scatter ? indices + at : nullptr,
                   kKind == Kind::mean ? 0 : start, empty ? -1 : static_cast<int>(first_cell)};
    }
    if (!empty) fold(copies, reads, flat_cell - plane * grid.output_cells);

    std::uint32_t at = flat_cell * grid.inner + column;
    DILCONV_UNROLL
    for (int k = 0; k < kCopies; ++k, at += grid.target_pitch) {
      if (k > 0 && k > last) break;
      const float total = copies[k].total;
      result[at] = narrow<T>(kKind == Kind::mean ? total / divisor + start : total);
      if (kKind == Kind::located_max) indices[at] = copies[k].best;
    }
  }
};

// A tensor's axes, as (outer, those from `first` to before `end`, inner).
struct Split {
  int first, end;
  Index outer = 1, inner = 1;
};

std::optional<Split> split_around_windows(const WindowProblem& p) {
  if (p.dtype == DType::float64 || p.dtype > DType::float16 || !fits_int(p)) return std::nullopt;
  const int rank = static_cast<int>(p.axes.size());
  const auto is_plain = [&](int a) {
    return p.axes[a].is_identity() && (p.divide == Divide::nothing || p.tallies[a].taps == 1);
  };
  Split split{0, rank};
  while (split.first < split.end && is_plain(split.first))
    split.outer *= p.axes[split.first++].input;
  while (split.first < split.end && is_plain(split.end - 1))
    split.inner *= p.axes[--split.end].input;
  // Indices count through cells, so plain axes that they cover stay with the windowed ones.
  Index cells = 1, reads = 1;
  for (int a = split.first; a < split.end; ++a) cells *= p.axes[a].input;
  while (p.with_indices && split.inner > p.indexing.channels) {
    cells *= p.axes[split.end].input;
    split.inner /= p.axes[split.end++].input;
  }
  while (p.with_indices && cells < p.indexing.cells && split.first > 0) {
    cells *= p.axes[--split.first].input;
    split.outer /= p.axes[split.first].input;
  }
  if (split.end - split.first > kPoolAxes) return std::nullopt;
  for (int a = split.first; a < split.end; ++a) {
    reads *= p.axes[a].most_reads();
    if (reads > kMostFusedReads) return std::nullopt;
  }
  const bool indexed = split.inner == p.indexing.channels && cells == p.indexing.cells;
  return indexed || !p.with_indices ? std::optional(split) : std::nullopt;
}

PoolGrid make_grid(const WindowProblem& p, const Split& split) {
  PoolGrid grid{};
  grid.inner = static_cast<int>(split.inner);
  grid.input_cells = grid.output_cells = 1;
  double divisor = p.divide == Divide::nothing ? 1 : p.divisor;
  for (int a = split.first; a < split.end; ++a) {
    const WindowAxis& axis = p.axes[a];
    const int slot = kPoolAxes - (split.end - a);
    grid.axes[slot] = Reader<int>(axis);
    grid.input_cells *= static_cast<int>(axis.input);
    grid.output_cells *= static_cast<int>(axis.output);
    if (p.divide == Divide::nothing) continue;
    if (is_constant(p.tallies[a], p.divide == Divide::operand ? axis.input : axis.output)) {
      divisor *= static_cast<double>(p.tallies[a].taps);
    } else {
      grid.counters[slot] = Counter<int>(p.tallies[a]);
      grid.counts = true;
    }
  }
  grid.divisor = static_cast<float>(divisor);
  grid.weight = static_cast<float>(1 / divisor);
  // Planes leave a warp's accesses whole, so columns are for when too few planes would fill up.
  const auto waste = [](Index size) { return 1.0 * round_up(size, kCopies) / size; };
  grid.copies_are_columns = waste(split.outer) > 1.25 * waste(split.inner);
  grid.last_copy = static_cast<int>(grid.copies_are_columns ? split.inner : split.outer) - 1;
  const int step = grid.last_copy / kCopies + 1;
  grid.copy_step = Divisor(step);
  grid.planes = grid.copies_are_columns ? static_cast<int>(split.outer) : step;
  grid.columns = Divisor(grid.copies_are_columns ? step : grid.inner);
  const auto pitch = [&](int cells) {
    return step * (grid.copies_are_columns ? 1 : cells * grid.inner);
  };
  grid.source_pitch = pitch(grid.input_cells);
  grid.target_pitch = pitch(grid.output_cells);
  return grid;
}

// The positions of a plan's buffers.
struct Slots {
  int operand, result, init, indices;
};

template <Kind kKind>
Plan make_plan(const WindowProblem& p, const Split& split, std::string algorithm, Slots slots) {
  const PoolGrid grid = make_grid(p, split);
  const auto run = [=]<class T>(T) -> Step {
    return [=](const Buffers& buffers, const Launch& where) {
      launch_items(Pool<T, kKind>{grid, static_cast<const T*>(buffers[slots.operand]),
                                  static_cast<const T*>(buffers[slots.init]),
                                  static_cast<T*>(buffers[slots.result]),
                                  static_cast<Index*>(buffers[slots.indices])},
                   grid.threads(), where.stream);
    };
  };
  const double results = 1.0 * split.outer * grid.output_cells * split.inner;
  return {std::move(algorithm),
          "pool",
          "",
          results * element_size(p.dtype) / kBytesPerSecond,
          0,
          p.dtype == DType::float32    ? run(float{})
          : p.dtype == DType::bfloat16 ? run(BFloat16{})
                                       : run(Float16{})};
}

}  // namespace

std::optional<Plan> plan_pool(const WindowProblem& p) {
  constexpr Slots kSlots{kWindowOperand, kWindowResult, kWindowInit, kWindowIndices};
  const std::optional<Split> split = split_around_windows(p);
  if (!split) return std::nullopt;
  if (p.reducer == Reducer::sum && p.divide != Divide::result) {
    return make_plan<Kind::spread>(p, *split, "separable", kSlots);
  }
  if (std::ranges::any_of(p.axes, [](const WindowAxis& a) { return a.base > 1; }))
    return std::nullopt;
  if (p.reducer == Reducer::sum) return make_plan<Kind::mean>(p, *split, "separable", kSlots);
  if (p.reducer != Reducer::max) return std::nullopt;
  return p.with_indices ? make_plan<Kind::located_max>(p, *split, "separable", kSlots)
                        : make_plan<Kind::max>(p, *split, "separable", kSlots);
}

std::optional<Plan> plan_pool_scatter(const ScatterProblem& scatter) {
  constexpr int kAbsent = kScatterResult + 1;
  WindowProblem p;
  p.dtype = scatter.dtype;
  p.with_indices = true;
  p.indexing.channels = scatter.channels;
  p.axes.push_back({scatter.batch, scatter.batch});
  for (const WindowAxis& axis : scatter.axes) {
    p.axes.push_back(axis.transposed());
    p.indexing.cells *= axis.output;
  }
  p.axes.push_back({scatter.channels, scatter.channels});
  const std::optional<Split> split = split_around_windows(p);
  if (!split) return std::nullopt;
  return make_plan<Kind::scatter>(p, *split, "gather",
                                  {kScatterValues, kScatterResult, kAbsent, kScatterIndices});
}

}  // namespace dilconv::cuda::window
