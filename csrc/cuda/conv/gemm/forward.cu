// The forward pass, and so the input gradient, as a GEMM. Rows are output cells, columns output
// channels, and the depth is (tap, input channel), less the taps that only meet padding in the
// tile.
//
// Rows go by runs of up to 16 cells, through the whole batch before the next run. A tile thus
// covers a small part of the map, and many of a large dilation's taps miss it. Weights are packed
// as [group][output][tap][input]. Float inputs are channels-last in whole aligned chunks; int8 is
// read where it lies, in any layout.
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/gemm/main_loop.cuh"
#include "cuda/conv/packing.h"

namespace dilconv::cuda {
namespace {

struct Tiling {
  Geometry g;
  Divisor size[kAxes], batch, column_tiles, row_tiles;
  int run_bits;
  int chunks;  // of one tap's input channels
  bool store_across_channels;
};

// The most bytes of neighbouring int8 channels that can be copied at once: 16, 4 or 1.
int int8_copy_bytes(const Geometry& g, const void* input) {
  std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(input) | g.in_channels | g.input.batch;
  for (int a = 0; a < kAxes; ++a) bits |= g.axes[a].input > 1 ? g.input.spatial[a] : 0;
  if (g.input.quads) return (bits | g.input.channel) % 4 == 0 ? 4 : 1;
  return g.input.channel != 1 ? 1 : bits % 16 == 0 ? 16 : bits % 4 == 0 ? 4 : 1;
}

// Where a row's first tap reads, and where its results go.
struct RowSource {
  Offset offset;
  int at[kAxes];
};
struct alignas(8) RowResult {
  Offset output, side;  // kAbsent past the end
};
constexpr Offset kAbsent = ~Offset{0};

template <class ProductT>
class ForwardLoader {
 public:
  using Product = ProductT;
  using T = typename Product::Element;
  static constexpr int kTableBytes = kGemmRows * sizeof(RowResult);

  struct Arguments : Tiling {
    int copy_bytes;
    bool store_runs;
    const T *input, *weight;
    FusedStore<T> store;
  };

  DILCONV_DEVICE ForwardLoader(const Arguments& arguments, int block) : a_(arguments) {
    first_column_ = a_.column_tiles.peel(block) * Product::kColumns;
    first_row_ = a_.row_tiles.peel(block) * kGemmRows;
    group_ = block;
    DILCONV_UNROLL
    for (int i = 0; i < kCopies; ++i) sources_[i] = row_source(i * kRowsPerCopy + my_row());
    const int run = (1 << a_.run_bits) - 1;
    const int last_cell = std::min(locate(kGemmRows - 1).cell | run, a_.g.output_cells() - 1);
    taps_ = live_partners<true>(a_.g, bounding_box(locate(0).cell & ~run, last_cell, a_.size));
    DILCONV_UNROLL
    for (int a = 0; a < kAxes; ++a) tap_[a] = taps_.begin[a];
    if (steps() > 0) advance(my_chunk());
  }

  DILCONV_DEVICE int steps() const {
    return (taps_.volume() * a_.chunks + kChunksPerRow - 1) / kChunksPerRow;
  }

  DILCONV_DEVICE void load(char* stage) {
    const bool live = tap_[0] < taps_.end[0];
    stage += offset_in_rows(my_row(), my_chunk());
    load_inputs(stage, live);
    load_weights(stage + Product::kLeftBytes, live);
    advance(kChunksPerRow);
  }

  DILCONV_DEVICE bool begin_stores(char* table) {
    results_ = reinterpret_cast<RowResult*>(table);
    // Lanes that run along cells keep to one row each, and need no table.
    const bool spread = a_.store_runs && !a_.store_across_channels;
    my_result_ = row_result(thread_index() * (spread ? Slab<Product>::kRun : 1) % kGemmRows);
    results_[thread_index()] = my_result_;
    return a_.store_across_channels;
  }

  DILCONV_DEVICE void store(const Slab<Product>& slab, int first_column) const {
    if (a_.store_runs) {
      store_runs<Slab<Product>::kRun>(slab, first_column_ + first_column);
    } else {
      store_runs<1>(slab, first_column_ + first_column);
    }
  }

 private:
  static_assert(kGemmRows == kGemmThreads);
  static constexpr int kCopies = kGemmRows / kRowsPerCopy;
  static constexpr bool kInt8 = std::is_same_v<T, std::int8_t>;

  struct Place {
    int n, cell;
  };

  // Narrow copies are coalesced when lanes run along cells, whole chunks when along channels.
  DILCONV_DEVICE bool whole_chunks() const { return !kInt8 || a_.copy_bytes == kChunkBytes; }
  DILCONV_DEVICE int my_chunk() const {
    return whole_chunks() ? thread_index() % kChunksPerRow : thread_index() / kRowsPerCopy;
  }
  DILCONV_DEVICE int my_row() const {
    return whole_chunks() ? thread_index() / kChunksPerRow : thread_index() % kRowsPerCopy;
  }

  DILCONV_DEVICE Place locate(int row) const {
    int run = (first_row_ + row) >> a_.run_bits;
    const int n = a_.batch.peel(run);
    return {n, (run << a_.run_bits) + (row & ((1 << a_.run_bits) - 1))};
  }

  // Returns whether the cell is inside the output.
  DILCONV_DEVICE bool find_output(int cell, int (&output)[kAxes]) const {
    DILCONV_UNROLL
    for (int a = kAxes - 1; a >= 0; --a) output[a] = a_.size[a].peel(cell);
    return cell == 0;
  }

  DILCONV_DEVICE RowSource row_source(int row) const {
    const Place place = locate(row);
    RowSource source;
    const bool inside = find_output(place.cell, source.at);
    DILCONV_UNROLL
    for (int a = 0; a < kAxes; ++a) source.at[a] = a_.g.axes[a].source(source.at[a], 0);
    source.offset = a_.g.input.cell_offset(place.n, source.at);
    if (!inside) source.at[0] = kNowhere;
    return source;
  }

  DILCONV_DEVICE RowResult row_result(int row) const {
    const Geometry& g = a_.g;
    const Place place = locate(row);
    int output[kAxes];
    if (!find_output(place.cell, output)) return {kAbsent, kAbsent};
    return {g.first_output + g.output.cell_offset(place.n, output),
            g.first_side + g.side.cell_offset(place.n, output)};
  }

  template <int kWidth>
  DILCONV_DEVICE void store_runs(const Slab<Product>& slab, int first_column) const {
    constexpr int kBatch = 4, kPitch = kGemmThreads * kWidth;
    const Geometry& g = a_.g;
    const bool across = a_.store_across_channels;
    DILCONV_NO_UNROLL
    for (int first = thread_index() * kWidth;
         first < Slab<Product>::kSums && first_column + slab.cell(first).column < g.out_channels;
         first += kBatch * kPitch) {
      typename Product::Sum values[kBatch * kWidth];
      Site<Offset> sites[kBatch];
      DILCONV_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const auto run = slab.template read<kWidth>(first + i * kPitch);
        DILCONV_UNROLL
        for (int j = 0; j < kWidth; ++j) values[i * kWidth + j] = run.at[j];
        const auto cell = slab.cell(first + i * kPitch);
        const RowResult row = across ? results_[cell.row] : my_result_;
        const bool inside = first_column + cell.column < g.out_channels;
        const Offset channel = group_ * g.out_channels + (inside ? first_column + cell.column : 0);
        sites[i] = {inside && row.output != kAbsent, channel,
                    row.output + g.output.channel_offset(channel),
                    row.side + g.side.channel_offset(channel)};
      }
      a_.store.template runs<kWidth>(values, across, [&](int i) { return sites[i]; });
    }
  }

  DILCONV_DEVICE void advance(int chunks) {
    for (chunk_ += chunks; chunk_ >= a_.chunks && tap_[0] < taps_.end[0]; chunk_ -= a_.chunks) {
      if (++tap_[2] < taps_.end[2]) continue;
      tap_[2] = taps_.begin[2];
      if (++tap_[1] < taps_.end[1]) continue;
      tap_[1] = taps_.begin[1];
      ++tap_[0];
    }
  }

  DILCONV_DEVICE void gather_int8(char* destination, Offset cell, bool live) const {
    const Geometry& g = a_.g;
    const auto source = [&](int c) {
      return a_.input + (cell + g.input.channel_offset(group_ * g.in_channels + c));
    };
    const int first = chunk_ * kChunkBytes, end = live ? g.in_channels : 0;
    if (a_.copy_bytes == 4) {
      DILCONV_UNROLL
      for (int i = 0; i < kChunkBytes; i += 4) {
        copy_async<4>(destination + i, first + i < end ? source(first + i) : a_.input,
                      first + i < end);
      }
    } else {
      Pack<T, kChunkBytes> bytes;
      DILCONV_UNROLL
      for (int i = 0; i < kChunkBytes; ++i)
        bytes.at[i] = first + i < end ? *source(first + i) : T{};
      *reinterpret_cast<Pack<T, kChunkBytes>*>(destination) = bytes;
    }
  }

  DILCONV_DEVICE void load_inputs(char* destination, bool tap_is_live) const {
    const Geometry& g = a_.g;
    const int shift[kAxes] = {tap_[0] * g.axes[0].dilation, tap_[1] * g.axes[1].dilation,
                              tap_[2] * g.axes[2].dilation};
    const Offset tap = g.input.cell_offset(0, shift);
    const auto reaches = [&](const RowSource& row) -> bool {
      return tap_is_live & g.axes[0].holds(row.at[0] + shift[0]) &
             g.axes[1].holds(row.at[1] + shift[1]) & g.axes[2].holds(row.at[2] + shift[2]);
    };
    if (whole_chunks()) {
      const Offset start = tap + Offset(group_ * a_.chunks + chunk_) * Product::kPerChunk;
      DILCONV_UNROLL
      for (int i = 0; i < kCopies; ++i) {
        const bool live = reaches(sources_[i]);
        copy_async<kChunkBytes>(destination + i * kRowsPerCopy * kRowBytes,
                                a_.input + (live ? sources_[i].offset + start : 0), live);
      }
    } else if constexpr (kInt8) {
      // The loop stays rolled, since four gathers in flight would not fit in the registers.
      DILCONV_NO_UNROLL
      for (int i = 0; i < kCopies; ++i) {
        RowSource row = sources_[0];
        DILCONV_UNROLL
        for (int j = 1; j < kCopies; ++j) row = i == j ? sources_[j] : row;
        gather_int8(destination + i * kRowsPerCopy * kRowBytes, row.offset + tap, reaches(row));
      }
    }
  }

  DILCONV_DEVICE void load_weights(char* destination, bool tap_is_live) const {
    const Geometry& g = a_.g;
    Offset tap = g.first_tap;
    DILCONV_UNROLL
    for (int a = 0; a < kAxes; ++a) tap += Offset(tap_[a]) * g.axes[a].tap_pitch;
    DILCONV_UNROLL
    for (int row = 0; row < Product::kColumns; row += kRowsPerCopy) {
      const int column = first_column_ + row + my_row();
      const bool live = tap_is_live && column < g.out_channels;
      const Offset output = group_ * g.out_channels + column;
      const Offset chunk = live ? (output * g.weight_taps + tap) * a_.chunks + chunk_ : 0;
      copy_async<kChunkBytes>(destination + row * kRowBytes, a_.weight + chunk * Product::kPerChunk,
                              live);
    }
  }

  const Arguments& a_;
  RowSource sources_[kCopies];
  RowResult *results_, my_result_;
  int first_column_, first_row_, group_;
  Box taps_;
  // This thread's place in the depth.
  int tap_[kAxes], chunk_ = 0;
};

Tiling make_tiling(const Geometry& g, int columns, int per_chunk, bool store_across_channels) {
  Tiling t;
  t.g = g;
  for (int a = 0; a < kAxes; ++a) t.size[a] = Divisor(g.axes[a].output);
  t.batch = Divisor(g.batch);
  // The longest run that wastes few rows. It keeps stores to channels-first results coalesced.
  t.run_bits = 4;
  while (round_up(g.output_cells(), 1 << t.run_bits) > 1.07 * g.output_cells()) --t.run_bits;
  t.column_tiles = Divisor(ceil_div(g.out_channels, columns));
  t.row_tiles = Divisor(ceil_div(g.batch * round_up(g.output_cells(), 1 << t.run_bits), kGemmRows));
  t.chunks = static_cast<int>(ceil_div(g.in_channels, per_chunk));
  t.store_across_channels = store_across_channels;
  return t;
}

template <class Product>
Plan plan(Pipeline pipeline, const ConvProblem& p) {
  using T = typename Product::Element;
  using Kernel = Gemm<ForwardLoader<Product>>;
  pack_weight(pipeline, p, WeightOrder::group_out_tap_in, Product::kPerChunk);
  const Runs runs{Slab<Product>::kRun, channels_are_innermost(p, result_buffer(p.pass))};
  const RunCondition in_runs(p, {result_buffer(p.pass)}, runs);
  for (const Geometry& g : as_forward_passes(p)) {
    const Tiling t = make_tiling(g, Product::kColumns, Product::kPerChunk, runs.across_channels);
    const bool whole_runs =
        (runs.across_channels ? g.out_channels : 1 << t.run_bits) % runs.width == 0;
    const Index blocks = Index{g.groups} * t.row_tiles.value() * t.column_tiles.value();
    const double steps = ceil_div(g.taps() * t.chunks, kChunksPerRow);
    const bool bytewise = sizeof(T) == 1 && int8_copy_bytes(g, nullptr) == 1;
    const double cycles = gemm_cycles<Product>(steps) + (bytewise ? 500 * steps : 0);
    pipeline.add({1.0 * blocks, cycles, g.elements() * sizeof(T)},
                 [=](Buffers& buffers, const Launch& on) {
                   const auto* input = static_cast<const T*>(buffers[source_buffer(p.pass)]);
                   launch(Kernel{{t,
                                  sizeof(T) == 1 ? int8_copy_bytes(g, input) : kChunkBytes,
                                  whole_runs && in_runs.holds(buffers),
                                  input,
                                  static_cast<const T*>(buffers[kWeight]),
                                  {p, buffers}}},
                          blocks, Kernel::kSharedBytes, on.stream);
                 });
  }
  return finish_gemm<Product>(pipeline);
}

}  // namespace

void add_gemm_forward_plans(std::vector<Plan>& plans, const Pipeline& start, const ConvProblem& p,
                            bool tf32) {
  with_float_or_int8_type(p.dtype, [&]<class T>(T) {
    for_each_tile<T, false>(tf32, [&]<class Product>(std::type_identity<Product>) {
      plans.push_back(plan<Product>(start, p));
    });
  });
}

}  // namespace dilconv::cuda
