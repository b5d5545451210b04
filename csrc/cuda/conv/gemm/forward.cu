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
struct alignas(16) RowSource {
  Offset offset;
  int at[kAxes];
};
struct alignas(8) RowResult {
  Offset output, side;
};

template <class ProductT>
class ForwardLoader {
 public:
  using Product = ProductT;
  using T = typename Product::Element;
  static constexpr int kTableBytes = kGemmRows * (sizeof(RowSource) + sizeof(RowResult));

  struct Arguments : Tiling {
    int copy_bytes;
    const T *input, *weight;
    FusedStore<T> store;
  };

  DILCONV_DEVICE ForwardLoader(const Arguments& arguments, int block, char* table)
      : a_(arguments),
        sources_(reinterpret_cast<RowSource*>(table)),
        results_(reinterpret_cast<RowResult*>(sources_ + kGemmRows)) {
    first_column_ = a_.column_tiles.peel(block) * Product::kColumns;
    const int first_row = a_.row_tiles.peel(block) * kGemmRows;
    group_ = block;
    describe_row(first_row + thread_index());
    const int run = (1 << a_.run_bits) - 1;
    const int last_cell =
        std::min(locate(first_row + kGemmRows - 1).cell | run, a_.g.output_cells() - 1);
    taps_ =
        live_partners<true>(a_.g, bounding_box(locate(first_row).cell & ~run, last_cell, a_.size));
    DILCONV_UNROLL
    for (int a = 0; a < kAxes; ++a) tap_[a] = taps_.begin[a];
    if (steps() > 0) advance(my_chunk());
  }

  DILCONV_DEVICE int steps() const {
    return (taps_.volume() * a_.chunks + kChunksPerLine - 1) / kChunksPerLine;
  }

  DILCONV_DEVICE void load(char* stage) {
    const bool live = tap_[0] < taps_.end[0];
    stage += chunk_offset(my_line(), my_chunk());
    load_inputs(stage, live);
    load_weights(stage + Product::kLeftBytes, live);
    advance(kChunksPerLine);
  }

  template <class Sums>
  DILCONV_DEVICE void store(Sums sums) const {
    constexpr int kBatch = 8, kColumns = Product::kColumns;
    const Geometry& g = a_.g;
    const bool across = a_.store_across_channels;
    const int columns = std::min(+kColumns, g.out_channels - first_column_);
    const int row_step = across ? kGemmThreads / kColumns : 0, column_step = across ? 0 : 1;
    int row = across ? thread_index() / kColumns : thread_index();
    int column = across ? thread_index() % kColumns : 0;
    DILCONV_NO_UNROLL
    for (; row < kGemmRows && column < columns;
         row += kBatch * row_step, column += kBatch * column_step) {
      typename Product::Sum values[kBatch];
      Site<Offset> sites[kBatch];
      DILCONV_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int r = row + i * row_step, c = column + i * column_step;
        const Offset channel = group_ * g.out_channels + first_column_ + std::min(c, columns - 1);
        const RowResult cell = results_[r];
        values[i] = sums(r, c);
        sites[i] = {c < columns && sources_[r].at[0] != kNowhere, channel,
                    cell.output + g.output.channel_offset(channel),
                    cell.side + g.side.channel_offset(channel)};
      }
      a_.store(values, [&](int i) { return sites[i]; });
    }
  }

 private:
  static_assert(kGemmRows == kGemmThreads);
  static constexpr bool kInt8 = std::is_same_v<T, std::int8_t>;

  struct Place {
    int n, cell;
  };

  // Narrow copies are coalesced when lanes run along cells, whole chunks when along channels.
  DILCONV_DEVICE bool whole_chunks() const { return !kInt8 || a_.copy_bytes == kChunkBytes; }
  DILCONV_DEVICE int my_chunk() const {
    return whole_chunks() ? thread_index() % kChunksPerLine : thread_index() / kLinesPerCopy;
  }
  DILCONV_DEVICE int my_line() const {
    return whole_chunks() ? thread_index() / kChunksPerLine : thread_index() % kLinesPerCopy;
  }

  DILCONV_DEVICE Place locate(int row) const {
    int run = row >> a_.run_bits;
    const int n = a_.batch.peel(run);
    return {n, (run << a_.run_bits) + (row & ((1 << a_.run_bits) - 1))};
  }

  DILCONV_DEVICE void describe_row(int row) {
    const Geometry& g = a_.g;
    Place place = locate(row);
    int output[kAxes];
    RowSource source;
    DILCONV_UNROLL
    for (int a = kAxes - 1; a >= 0; --a) {
      output[a] = a_.size[a].peel(place.cell);
      source.at[a] = g.axes[a].source(output[a], 0);
    }
    source.offset = g.input.cell_offset(place.n, source.at);
    if (place.cell > 0) source.at[0] = kNowhere;
    sources_[thread_index()] = source;
    results_[thread_index()] = {g.first_output + g.output.cell_offset(place.n, output),
                                g.side.cell_offset(place.n, output)};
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
      // Read first: the copies are ordered against every other access to shared memory.
      Offset offsets[kGemmRows / kLinesPerCopy];
      unsigned live = 0;
      DILCONV_UNROLL
      for (int i = 0; i < kGemmRows / kLinesPerCopy; ++i) {
        const RowSource row = sources_[i * kLinesPerCopy + my_line()];
        offsets[i] = reaches(row) ? row.offset + start : 0;
        live |= unsigned{reaches(row)} << i;
      }
      DILCONV_UNROLL
      for (int i = 0; i < kGemmRows / kLinesPerCopy; ++i) {
        copy_async<kChunkBytes>(destination + i * kLinesPerCopy * kLineBytes, a_.input + offsets[i],
                                live >> i & 1);
      }
    } else if constexpr (kInt8) {
      DILCONV_NO_UNROLL
      for (int line = 0; line < kGemmRows; line += kLinesPerCopy) {
        const RowSource row = sources_[line + my_line()];
        gather_int8(destination + line * kLineBytes, row.offset + tap, reaches(row));
      }
    }
  }

  DILCONV_DEVICE void load_weights(char* destination, bool tap_is_live) const {
    const Geometry& g = a_.g;
    Offset tap = g.first_tap;
    DILCONV_UNROLL
    for (int a = 0; a < kAxes; ++a) tap += Offset(tap_[a]) * g.axes[a].tap_pitch;
    DILCONV_UNROLL
    for (int line = 0; line < Product::kColumns; line += kLinesPerCopy) {
      const int column = first_column_ + line + my_line();
      const bool live = tap_is_live && column < g.out_channels;
      const Offset output = group_ * g.out_channels + column;
      const Offset chunk = live ? (output * g.weight_taps + tap) * a_.chunks + chunk_ : 0;
      copy_async<kChunkBytes>(destination + line * kLineBytes,
                              a_.weight + chunk * Product::kPerChunk, live);
    }
  }

  const Arguments& a_;
  RowSource* sources_;
  RowResult* results_;
  int first_column_, group_;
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
  for (const Geometry& g : as_forward_passes(p)) {
    const Tiling t = make_tiling(g, Product::kColumns, Product::kPerChunk,
                                 channels_are_innermost(p, result_buffer(p.pass)));
    const Index blocks = Index{g.groups} * t.row_tiles.value() * t.column_tiles.value();
    const double steps = ceil_div(g.taps() * t.chunks, kChunksPerLine);
    const bool bytewise = sizeof(T) == 1 && int8_copy_bytes(g, nullptr) == 1;
    const double cycles = gemm_cycles<Product>(steps) + (bytewise ? 1000 * steps : 0);
    pipeline.add({1.0 * blocks, cycles, g.elements() * sizeof(T)},
                 [=](Buffers& buffers, const Launch& on) {
                   const auto* input = static_cast<const T*>(buffers[source_buffer(p.pass)]);
                   launch(Kernel{{t,
                                  sizeof(T) == 1 ? int8_copy_bytes(g, input) : kChunkBytes,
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
