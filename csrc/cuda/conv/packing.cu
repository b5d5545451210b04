// Weights: a thread per element of the copy.
// Activations: a block transposes a tile of kTile elements, up to 64 channels wide, through shared
// memory, reading it in the source's memory order and writing it in the copy's.
#include "cuda/conv/packing.h"

#include "cuda/conv/geometry.h"
#include "cuda/divisor.cuh"

namespace dilconv::cuda {
namespace {

constexpr int kBlock = 256;
constexpr int kTile = 2048;

// One index of the copy. Those from `live` on are padding.
struct Digit {
  Divisor size;
  int live;
  Index stride;
};
constexpr int kDigits = 3 + kAxes;

template <class From, class To>
struct PackWeight {
  static constexpr int kThreads = kBlock;

  std::array<Digit, kDigits> digits;  // innermost first
  const From* weight;
  To* packed;

  DILCONV_DEVICE void operator()(Index block) const {
    const int index = static_cast<int>(block) * kThreads + thread_index();
    int rest = index;
    Index offset = 0;
    bool live = true;
    DILCONV_UNROLL
    for (int d = 0; d < kDigits; ++d) {
      const int i = digits[d].size.peel(rest);
      live &= i < digits[d].live;
      offset += i * digits[d].stride;
    }
    if (rest > 0) return;
    const From value = live ? weight[offset] : From{};
    if constexpr (std::is_same_v<From, To>) {
      packed[index] = value;
    } else {
      packed[index] = widen(value);
    }
  }
};

template <class From, class To>
void add_weight_copy(Pipeline& pipeline, const std::array<Digit, kDigits>& digits) {
  Index count = 1;
  for (const Digit& digit : digits) count *= digit.size.value();
  const auto packed = pipeline.reserve<To>(count);
  const Index blocks = ceil_div(count, kBlock);
  pipeline.add({1.0 * blocks, 200, 2.0 * count * sizeof(To)},
               [=](Buffers& buffers, const Launch& on) {
                 const auto* weight = static_cast<const From*>(buffers[kWeight]);
                 launch(PackWeight<From, To>{digits, weight, packed.in(on)}, blocks, 0, on.stream);
                 buffers.set(kWeight, packed.in(on));
               });
}

struct Transposition {
  Layout from, to;
  bool read_across_channels, write_across_channels;
  int channel_bits;
  int batch, groups, channels;
  Divisor size[kAxes], padded_channels, channel_tiles;

  DILCONV_HOST_DEVICE int tile_cells() const { return kTile >> channel_bits; }
  DILCONV_HOST_DEVICE int tile_channels() const { return 1 << channel_bits; }
};

// The offsets of a cell or a channel, or kAbsent.
struct Ends {
  Offset from, to;
};
constexpr Offset kAbsent = ~Offset{0};

template <class T>
struct PackActivations {
  static constexpr int kThreads = kBlock;
  static constexpr int kPerThread = kTile / kThreads;
  // Rows are padded by a bank so that a column spans them all.
  static constexpr int kRowPadding = sizeof(T) < 4 ? 2 : 1;

  Transposition t;
  const T* source;
  T* packed;

  static std::size_t shared_bytes(const Transposition& t) {
    return (t.tile_cells() + t.tile_channels()) * sizeof(Ends) +
           (kTile + t.tile_channels() * kRowPadding) * sizeof(T);
  }

  DILCONV_DEVICE Ends locate_cell(int n) const {
    int at[kAxes];
    DILCONV_UNROLL
    for (int a = kAxes - 1; a >= 0; --a) at[a] = t.size[a].peel(n);
    if (n >= t.batch) return {kAbsent, kAbsent};
    return {t.from.cell_offset(n, at), t.to.cell_offset(n, at)};
  }

  DILCONV_DEVICE Ends locate_channel(int channel) const {
    int group = channel;
    const int c = t.padded_channels.peel(group);
    if (group >= t.groups) return {kAbsent, kAbsent};
    return {c < t.channels ? (group * t.channels + c) * t.from.channel : kAbsent,
            channel * t.to.channel};
  }

  DILCONV_DEVICE void operator()(Index block) const {
    const int thread = thread_index(), cells = t.tile_cells(), channels = t.tile_channels();
    Ends *cell_ends = shared_memory<Ends>(), *channel_ends = cell_ends + cells;
    T* tile = reinterpret_cast<T*>(channel_ends + channels);
    int cell_tile = static_cast<int>(block);
    const int first_channel = t.channel_tiles.peel(cell_tile) * channels;
    for (int i = thread; i < cells; i += kThreads)
      cell_ends[i] = locate_cell(cell_tile * cells + i);
    if (thread < channels) channel_ends[thread] = locate_channel(first_channel + thread);
    sync_block();
    const auto each = [&](bool across_channels, auto body) {
      DILCONV_UNROLL
      for (int i = 0; i < kPerThread; ++i) {
        const int e = i * kThreads + thread;
        const int cell = across_channels ? e >> t.channel_bits : e & (cells - 1);
        const int channel = across_channels ? e & (channels - 1) : (e << t.channel_bits) / kTile;
        body(i, tile[channel * (cells + kRowPadding) + cell], cell_ends[cell],
             channel_ends[channel]);
      }
    };
    T values[kPerThread];
    each(t.read_across_channels, [&](int i, T&, Ends cell, Ends channel) {
      const bool live = cell.from != kAbsent && channel.from != kAbsent;
      values[i] = live ? source[cell.from + channel.from] : T{};
    });
    each(t.read_across_channels, [&](int i, T& slot, Ends, Ends) { slot = values[i]; });
    sync_block();
    each(t.write_across_channels, [&](int, T& slot, Ends cell, Ends channel) {
      if (cell.to != kAbsent && channel.to != kAbsent) packed[cell.to + channel.to] = slot;
    });
  }
};

}  // namespace

void pack_weight(Pipeline& pipeline, const ConvProblem& p, WeightOrder order, int multiple) {
  const auto digit = [](Index size, Index stride) {
    return Digit{Divisor(size), static_cast<int>(size), stride};
  };
  const auto tap = [&](int a) { return digit(p.axes[a].taps, p.weight.spatial[a]); };
  const Digit group = digit(p.groups, p.out_channels * p.weight.batch);
  Digit in = digit(p.in_channels, p.weight.channel), out = digit(p.out_channels, p.weight.batch);
  if (p.pass == Pass::input_grad) std::swap(in, out);
  Digit& last = order == WeightOrder::group_out_tap_in ? in : out;
  last.size = Divisor(round_up(last.live, multiple));
  with_float_or_int8_type(p.dtype, [&]<class T>(T) {
    if (order == WeightOrder::group_out_tap_in) {
      add_weight_copy<T, T>(pipeline, {in, tap(2), tap(1), tap(0), out, group});
    } else {
      add_weight_copy<T, Accumulator<T>>(pipeline, {out, group, in, tap(2), tap(1), tap(0)});
    }
  });
}

void pack_activations(Pipeline& pipeline, ConvProblem& p, ConvBuffer buffer, ActivationOrder order,
                      int multiple) {
  const Activations a = activations(p, buffer);
  const Index padded = round_up(a.channels, multiple), channels = p.groups * padded;
  const bool last = order == ActivationOrder::channels_last;
  const Index cell = last ? channels : 1;
  const Strides strides{channels * a.cells(),
                        last ? 1 : a.cells(),
                        {a.size[1] * a.size[2] * cell, a.size[2] * cell, cell}};
  const int channel_bits = shift_to_hold(channels, 64);
  const Transposition t{compact(a.strides),
                        compact(strides),
                        channels_are_innermost(p, buffer),
                        last,
                        channel_bits,
                        static_cast<int>(p.batch),
                        static_cast<int>(p.groups),
                        static_cast<int>(a.channels),
                        {Divisor(a.size[0]), Divisor(a.size[1]), Divisor(a.size[2])},
                        Divisor(padded),
                        Divisor(ceil_div(channels, 1 << channel_bits))};
  const Index count = p.batch * strides.batch;
  const Index blocks = t.channel_tiles.value() * ceil_div(p.batch * a.cells(), t.tile_cells());
  // Only bits move, so the two half types share a kernel.
  with_float_type(p.dtype, [&]<class Element>(Element) {
    using T = std::conditional_t<sizeof(Element) == 2, std::uint16_t, Element>;
    const auto packed = pipeline.reserve<T>(count);
    pipeline.add(
        {1.0 * blocks, 500, 2.0 * count * sizeof(T)}, [=](Buffers& buffers, const Launch& on) {
          launch(PackActivations<T>{t, static_cast<const T*>(buffers[buffer]), packed.in(on)},
                 blocks, PackActivations<T>::shared_bytes(t), on.stream);
          buffers.set(buffer, packed.in(on));
        });
  });
  (buffer == kInput ? p.input : p.output) = strides;
}

}  // namespace dilconv::cuda
