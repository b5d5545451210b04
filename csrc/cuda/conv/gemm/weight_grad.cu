// The weight gradient as a GEMM. Rows are (tap, input channel), columns output channels, and the
// depth is the batch and the output cells, less those at which the tile's taps only meet padding.
//
// Both operands are channels-last in whole aligned chunks. The depth is split among blocks, each
// of which writes one part.
#include "cuda/conv/gemm/main_loop.cuh"
#include "cuda/conv/reduction.cuh"

namespace dilconv::cuda {
namespace {

// Tensor cores round their running sums toward zero, so the error grows with the depth itself.
constexpr Index kMostDepth = 65536;

struct Tiling {
  Geometry g;
  Divisor taps[kAxes], column_tiles, row_tiles, groups;
  Divisor in_channels;  // rounded up to whole chunks, as is the next
  int out_channels;
  int splits;
};

template <class ProductT>
class WeightGradLoader {
 public:
  using Product = ProductT;
  using T = typename Product::Element;
  static constexpr int kTableBytes = 0;

  struct Arguments : Tiling {
    const T *input, *grad;
    typename Product::Sum* parts;
  };

  DILCONV_DEVICE WeightGradLoader(const Arguments& arguments, int block) : a_(arguments) {
    const Geometry& g = a_.g;
    first_column_ = a_.column_tiles.peel(block) * Product::kColumns;
    first_row_ = a_.row_tiles.peel(block) * kGemmRows;
    group_ = a_.groups.peel(block);
    split_ = block;
    int first_tap = first_row_, last_tap = first_row_ + kGemmRows - 1;
    a_.in_channels.peel(first_tap);
    a_.in_channels.peel(last_tap);
    const Box outputs = live_partners<false>(
        g, bounding_box(first_tap, std::min(last_tap, g.weight_taps - 1), a_.taps));
    DILCONV_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      first_output_[a] = outputs.begin[a];
      outputs_[a] = Divisor(std::max(outputs.size(a), 1));
    }
    const Index all_steps = ceil_div(g.batch * outputs.volume(), kDepth);
    const int first_step = static_cast<int>(all_steps * split_ / a_.splits);
    steps_ = static_cast<int>(all_steps * (split_ + 1) / a_.splits) - first_step;
    depth_ = first_step * kDepth + thread_index() / kChunksPerLine;
    DILCONV_UNROLL
    for (int panel = 0; panel < kLeftPanels; ++panel)
      rows_[panel] = describe_row(first_row_ + my_place(panel));
  }

  DILCONV_DEVICE int steps() const { return steps_; }

  DILCONV_DEVICE void load(char* stage) {
    stage += offset_in_lines(thread_index() / kChunksPerLine, thread_index() % kChunksPerLine);
    DILCONV_UNROLL
    for (int line = 0; line < kDepth; line += kLinesPerCopy) {
      load_cell(stage + line * kLineBytes, depth_ + line);
    }
    depth_ += kDepth;
  }

  DILCONV_DEVICE bool begin_stores(char* /*table*/) const { return false; }

  DILCONV_DEVICE void store(const Slab<Product>& slab, int first_column) const {
    if (a_.g.in_channels % Slab<Product>::kRun == 0) {
      store_runs<Slab<Product>::kRun>(slab, first_column_ + first_column);
    } else {
      store_runs<1>(slab, first_column_ + first_column);
    }
  }

 private:
  static constexpr int kDepth = Product::kDepth;
  static constexpr int kPanelBytes = kDepth * kLineBytes;
  static constexpr int kLeftPanels = kGemmRows / Product::kPerLine;
  static constexpr int kRightPanels = ceil_div(Product::kColumns, Product::kPerLine);

  // How a chunk of rows moves the place that an output reads.
  struct Row {
    Offset offset;
    int shift[kAxes];
  };

  // The row or column at which this thread's chunk of a panel starts.
  DILCONV_DEVICE static int my_place(int panel) {
    return panel * Product::kPerLine + thread_index() % kChunksPerLine * Product::kPerChunk;
  }

  // A thread keeps to one run of rows.
  template <int kWidth>
  DILCONV_DEVICE void store_runs(const Slab<Product>& slab, int first_column) const {
    const Geometry& g = a_.g;
    const auto [row, my_column] = slab.cell(thread_index() * kWidth);
    int tap = first_row_ + row;
    const int channel = a_.in_channels.peel(tap);
    if (tap >= g.weight_taps || channel >= g.in_channels) return;
    const Index per_output = g.weight_taps * g.in_channels;
    const Index output = (Index{split_} * g.groups + group_) * g.out_channels + first_column;
    auto* part = a_.parts + output * per_output + tap * g.in_channels + channel;
    const int columns = std::min(+Slab<Product>::kColumns, g.out_channels - first_column);
    for (int c = my_column; c < columns; c += kWidth) {
      *reinterpret_cast<Pack<typename Product::Sum, kWidth>*>(part + c * per_output) =
          slab.template read<kWidth>(c * kGemmRows + row);
    }
  }

  DILCONV_DEVICE Row describe_row(int tap) const {
    const Offset channel = group_ * a_.in_channels.value() + a_.in_channels.peel(tap);
    Row row;
    DILCONV_UNROLL
    for (int a = kAxes - 1; a >= 0; --a)
      row.shift[a] = a_.taps[a].peel(tap) * a_.g.axes[a].dilation;
    row.offset = channel + a_.g.input.cell_offset(0, row.shift);
    if (tap > 0) row.shift[0] = kNowhere;
    return row;
  }

  DILCONV_DEVICE void load_cell(char* line, int n) const {
    const Geometry& g = a_.g;
    int output[kAxes], at[kAxes];
    DILCONV_UNROLL
    for (int a = kAxes - 1; a >= 0; --a) {
      output[a] = first_output_[a] + outputs_[a].peel(n);
      at[a] = g.axes[a].source(output[a], 0);
    }
    const Offset input = g.input.cell_offset(n, at);
    DILCONV_UNROLL
    for (int panel = 0; panel < kLeftPanels; ++panel) {
      const Row& row = rows_[panel];
      const bool live = (n < g.batch) & g.axes[0].holds(at[0] + row.shift[0]) &
                        g.axes[1].holds(at[1] + row.shift[1]) &
                        g.axes[2].holds(at[2] + row.shift[2]);
      copy_async<kChunkBytes>(line + panel * kPanelBytes,
                              a_.input + (live ? input + row.offset : 0), live);
    }
    const Offset grad = g.output.cell_offset(n, output) + group_ * a_.out_channels;
    DILCONV_UNROLL
    for (int panel = 0; panel < kRightPanels; ++panel) {
      const int column = first_column_ + my_place(panel);
      const bool live =
          n < g.batch && my_place(panel) < Product::kColumns && column < a_.out_channels;
      copy_async<kChunkBytes>(line + Product::kLeftBytes + panel * kPanelBytes,
                              a_.grad + (live ? grad + column : 0), live);
    }
  }

  const Arguments& a_;
  int first_column_, first_row_, group_, split_, steps_;
  int depth_;  // of this thread's next line
  int first_output_[kAxes];
  Divisor outputs_[kAxes];
  Row rows_[kLeftPanels];
};

template <class Product>
Plan plan(Pipeline pipeline, const ConvProblem& p) {
  using T = typename Product::Element;
  using Kernel = Gemm<WeightGradLoader<Product>>;
  Tiling t;
  t.g = compact(p);
  for (int a = 0; a < kAxes; ++a) t.taps[a] = Divisor(p.axes[a].taps);
  t.in_channels = Divisor(round_up(p.in_channels, Product::kPerChunk));
  t.out_channels = static_cast<int>(round_up(p.out_channels, Product::kPerChunk));
  t.column_tiles = Divisor(ceil_div(p.out_channels, Product::kColumns));
  t.row_tiles = Divisor(ceil_div(p.taps() * t.in_channels.value(), kGemmRows));
  t.groups = Divisor(p.groups);
  const Index tiles = p.groups * t.row_tiles.value() * t.column_tiles.value();
  const Index depth = p.batch * p.output_cells(), steps = ceil_div(depth, Product::kDepth);
  const auto load = [&](Index splits) {
    return Load{1.0 * tiles * splits, gemm_cycles<Product>(1.0 * steps / splits),
                t.g.elements() * sizeof(T)};
  };
  // More splits fill the last wave of blocks better, but each is a part to write and read back.
  const auto seconds = [&](Index splits) {
    const double bytes = 2.0 * splits * weight_sums(p, 1).size() * sizeof(typename Product::Sum);
    return pipeline.seconds(load(splits)) + pipeline.seconds({.bytes = bytes});
  };
  const auto filling = [&](int blocks_per_multiprocessor) {
    return std::max(split_count(pipeline, tiles, blocks_per_multiprocessor, steps, 16),
                    ceil_div(depth, kMostDepth));
  };
  t.splits = static_cast<int>(
      std::ranges::min({filling(2), filling(4), filling(6), filling(8)}, {}, seconds));
  const PartialSums sums = weight_sums(p, t.splits);
  const auto parts = pipeline.reserve<typename Product::Sum>(sums.parts * sums.size());
  pipeline.add(load(t.splits), [=](Buffers& buffers, const Launch& on) {
    launch(Kernel{{t, static_cast<const T*>(buffers[kInput]),
                   static_cast<const T*>(buffers[kOutput]), parts.in(on)}},
           tiles * t.splits, Kernel::kSharedBytes, on.stream);
  });
  add_totals(pipeline, sums, parts.offset, kWeight);
  return finish_gemm<Product>(pipeline);
}

}  // namespace

void add_gemm_weight_grad_plans(std::vector<Plan>& plans, const Pipeline& start,
                                const ConvProblem& p, bool tf32) {
  with_float_type(p.dtype, [&]<class T>(T) {
    for_each_tile<T, true>(tf32, [&]<class Product>(std::type_identity<Product>) {
      plans.push_back(plan<Product>(start, p));
    });
  });
}

}  // namespace dilconv::cuda
