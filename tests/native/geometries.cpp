#include "geometries.h"

namespace dilconv::test {
namespace {

enum Family { mixed, wide, narrow, depthwise, far, strided, long_rows, extreme };

constexpr double kMostProducts = 1.5e6;
constexpr double kMostElements = 4e4;

Index near_tile_edge(Random& random, std::initializer_list<Index> edges) {
  return random.pick(edges) + random.pick({-1, 0, 0, 0, 1});
}

void draw_channels(ConvProblem& p, int family, Random& random) {
  const auto draw = [&]() -> Index {
    if (family == wide) return near_tile_edge(random, {16, 24, 32, 48, 64, 72, 96, 128, 136});
    if (family == far) return random.pick({4, 8, 16, 20, 32, 40});
    return random.between(1, family == narrow || family == strided ? 17 : 8);
  };
  p.in_channels = draw();
  p.out_channels = draw();
  p.groups = random.pick({1, 1, 1, 2, 3});
  if (family == depthwise || (family > far && random.one_in(3))) {
    p.in_channels = 1;
    p.out_channels = random.pick({1, 1, 1, 1, 2, 3});
    p.groups = random.one_in(2) ? random.between(1, 6) : near_tile_edge(random, {8, 16, 32, 64});
  }
}

Axis draw_axis(int family, bool last, bool unit_stride, Random& random) {
  Axis axis;
  axis.input = random.between(1, last ? 36 : 13);
  axis.taps = random.pick({1, 2, 3, 3, 3, 3, 4, 5, 7});
  axis.dilation = random.pick({1, 1, 2, 2, 3, 4, 6});
  axis.stride = unit_stride ? 1 : random.between(1, 4);
  if (family == far) axis.dilation = random.between(axis.input / 3 + 1, axis.input + 2);
  if (family == long_rows && last) {
    axis.input = near_tile_edge(random, {64, 128, 256, 512, 1024, 2304});
    axis.taps = random.pick({2, 3, 3, 5, 7, 9, 11, 17, 35});
    axis.dilation = random.pick({1, 2, 5, 16, 33, 128});
  }
  const Index huge = random.pick({Index{1} << 20, (Index{1} << 31) - 1, Index{1} << 40});
  const bool vast = family == extreme && random.one_in(2);
  if (vast && random.one_in(2)) axis.stride = huge;
  if (vast && (axis.stride != huge || random.one_in(2))) axis.dilation = huge;
  const Index reach = (axis.taps - 1) * axis.dilation;
  Index after = 0;
  switch (random.between(0, axis.dilation == huge ? 2 : 5)) {
    case 0:
    case 1:  // same
      axis.pad = reach / 2;
      after = reach - axis.pad;
      break;
    case 2:  // causal
      axis.pad = reach;
      break;
    case 3:  // valid
      break;
    default:
      axis.pad = random.between(0, reach + 2);
      after = random.between(0, reach + 2);
  }
  if (axis.stride == huge && random.one_in(2)) axis.pad += huge;
  axis.output = std::max<Index>(axis.pad + axis.input + after - reach - 1, 0) / axis.stride + 1;
  return axis;
}

}  // namespace

ConvProblem draw_geometry(int family, Random& random) {
  const int rank = family == long_rows ? random.pick({1, 1, 2}) : random.pick({1, 2, 2, 3});
  for (;;) {
    ConvProblem p;
    p.rank = rank;
    p.batch = random.pick({1, 1, 2, 3, 5});
    draw_channels(p, family, random);
    const bool unit_stride = family != strided && !random.one_in(family == mixed ? 2 : 6);
    for (int a = kAxes - rank; a < kAxes; ++a) {
      p.axes[a] = draw_axis(family, a == kAxes - 1, unit_stride, random);
    }
    const double cells = 1.0 * p.batch * p.groups * std::max(p.input_cells(), p.output_cells());
    if (cells * p.in_channels * p.out_channels * p.taps() <= kMostProducts &&
        cells * std::max(p.in_channels, p.out_channels) <= kMostElements) {
      return p;
    }
  }
}

ConvProblem draw_ordinary(Random& random) {
  enum Kind { pointwise, stem, filter_bank, upsampling, small_groups };
  const auto kind = static_cast<Kind>(random.between(pointwise, small_groups));
  for (;;) {
    ConvProblem p;
    p.rank = kind == filter_bank ? 1 : random.pick({1, 2, 2, 3});
    p.batch = random.pick({1, 1, 2, 3});
    p.groups = random.pick({1, 1, 1, 2});
    p.in_channels = near_tile_edge(random, {2, 16, 32, 48, 80, 144, 304, 544});
    p.out_channels = near_tile_edge(random, {2, 8, 16, 32, 64, 80, 144, 304});
    if (kind == stem || kind == filter_bank) p.in_channels = random.between(1, 3);
    if (kind == small_groups) {
      p.groups = near_tile_edge(random, {8, 16, 32, 48});
      p.in_channels = random.pick({1, 1, 2, 3, 4, 8, 16});
      p.out_channels = random.pick<Index>({p.in_channels, p.in_channels, 1, 2, 5});
    }
    for (int a = kAxes - p.rank; a < kAxes; ++a) {
      Axis& axis = p.axes[a];
      axis.stride = kind == filter_bank  ? random.pick({1, 5, 16, 64})
                    : kind == upsampling ? random.pick({2, 2, 3, 4, 8})
                                         : random.pick({1, 1, 1, 2});
      axis.taps = kind == pointwise     ? 1
                  : kind == filter_bank ? random.pick({10, 32, 65, 256, 520})
                  : kind == upsampling
                      ? random.pick({axis.stride, axis.stride + 1, 2 * axis.stride})
                      : random.pick({2, 3, 3, 5});
      axis.pad = random.pick<Index>({0, axis.taps / 2});
      axis.output =
          p.rank == 1 ? random.pick({1, 2, 7, 16, 49, 160, 600}) : random.pick({1, 3, 7, 8, 16});
      axis.input = std::max<Index>(1, axis.source(axis.output - 1, axis.taps) - axis.pad +
                                          random.between(0, axis.stride - 1));
    }
    const double samples = 1.0 * p.batch * p.groups;
    const double weights = 1.0 * p.in_channels * p.out_channels * p.taps();
    const double elements =
        samples * std::max(p.input_cells() * p.in_channels, p.output_cells() * p.out_channels);
    if (samples * p.output_cells() * weights <= kMostProducts &&
        std::max(elements, p.groups * weights) <= kMostElements) {
      return p;
    }
  }
}

ConvProblem draw_long_kernel(Random& random) {
  enum Kind { filter, grouped_filter, wide_layer };
  const auto kind = static_cast<Kind>(random.between(filter, wide_layer));
  for (;;) {
    ConvProblem p;
    p.rank = kind == wide_layer ? random.pick({1, 1, 2}) : random.pick({1, 1, 1, 2});
    p.batch = random.pick({1, 1, 2, 3});
    p.groups = kind == grouped_filter ? near_tile_edge(random, {3, 8, 16}) : random.pick({1, 1, 2});
    for (Index* channels : {&p.in_channels, &p.out_channels}) {
      *channels = kind == wide_layer ? near_tile_edge(random, {8, 16, 32})
                  : kind == filter   ? random.between(1, 3)
                                     : 1;
    }
    for (int a = kAxes - p.rank; a < kAxes; ++a) {
      Axis& axis = p.axes[a];
      const bool last = a == kAxes - 1;
      axis.taps = kind == wide_layer ? random.pick({5, 7, 11, 21, 41})
                  : last             ? near_tile_edge(random, {17, 32, 48, 100, 256, 700})
                                     : 1;
      axis.dilation = random.pick({1, 1, 1, 2, 3, 10});
      const Index reach = (axis.taps - 1) * axis.dilation;
      axis.pad = random.pick<Index>({0, reach / 2, reach, random.between(0, reach + 2)});
      const Index after = random.pick<Index>({0, reach / 2, reach});
      axis.input = last ? random.between(1, random.pick({40, 300, 2000})) : random.between(1, 12);
      axis.output = std::max<Index>(axis.pad + axis.input + after - reach, 1);
    }
    const double cells = 1.0 * p.batch * p.groups * std::max(p.input_cells(), p.output_cells());
    if (cells * p.in_channels * p.out_channels * p.taps() <= kMostProducts &&
        cells * std::max(p.in_channels, p.out_channels) <= kMostElements) {
      return p;
    }
  }
}

ConvProblem draw_aligned_depthwise(Random& random) {
  for (;;) {
    ConvProblem p;
    p.rank = random.pick({1, 2, 2, 3});
    p.batch = random.between(1, 2);
    p.groups = 4 * random.pick({1, 2, 3, 9});
    for (int a = kAxes - p.rank; a < kAxes - 1; ++a) {
      p.axes[a] = draw_axis(depthwise, false, !random.one_in(6), random);
    }
    Axis& last = p.axes[kAxes - 1];
    last.input = 4 * random.between(1, p.rank == 1 ? 24 : 5);
    last.taps = random.pick({1, 2, 3, 3, 5});
    last.dilation = 4 * random.between(1, 2);
    last.pad = 4 * random.between(0, last.taps);
    last.output = std::max<Index>(last.input + last.pad - (last.taps - 1) * last.dilation, 4) +
                  4 * random.between(0, last.taps);
    const Index elements = p.batch * p.groups * std::max(p.input_cells(), p.output_cells());
    if (elements * p.taps() <= 30000) return p;
  }
}

}  // namespace dilconv::test
