#include "cpu/conv/tiled/counting.h"

#include <atomic>

#include "cpu/conv/cost.h"
#include "cpu/runtime/threads.h"

namespace dilconv::cpu::tiled {
namespace {

constexpr Index kStretch = 2048, kSamples = 8, kSampleLength = 4;
constexpr Index kStretchesPerWorker = 16;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// `values` is padded with zeros to a multiple of four.
float largest_magnitude(const float* values, Index count, bool integers) {
  using Four = float __attribute__((vector_size(16)));
  // Adding this rounds a smaller magnitude to an integer.
  constexpr float kRounder = 0x1p23;
  Four largest{};
  auto accepted = largest == largest;
  for (Index i = 0; i < count; i += 4) {
    Four value;
    std::memcpy(&value, values + i, sizeof value);
    value = value < 0 ? -value : value;
    accepted &= integers ? (value < kRounder) & (value + kRounder - kRounder == value) : value >= 0;
    largest = value > largest ? value : largest;
  }
  if (!(accepted[0] & accepted[1] & accepted[2] & accepted[3])) return kInfinity;
  return std::max({largest[0], largest[1], largest[2], largest[3]});
}

}  // namespace

Counting::Values::Values(ConvBuffer tensor, std::vector<Dimension> all) : buffer(tensor) {
  std::erase_if(all, [](const Dimension& each) { return each.count == 1 || each.stride == 0; });
  for (Dimension& each : all) {
    if (each.stride < 0) first += (each.count - 1) * each.stride;
    each.stride = std::abs(each.stride);
  }
  std::ranges::sort(all, {}, &Dimension::stride);
  for (const Dimension& each : all) {
    if (!dimensions.empty() && dimensions.back().count * dimensions.back().stride == each.stride) {
      dimensions.back().count *= each.count;
    } else {
      dimensions.push_back(each);
    }
  }
  if (dimensions.empty()) dimensions.push_back({1, 1});
  stretches = ceil_div(dimensions[0].count, kStretch);
  for (std::size_t d = 1; d < dimensions.size(); ++d) stretches *= dimensions[d].count;
}

Counting::Counting(const Conv& conv, const Settings& settings)
    : kernels_(kernels_for<float>(settings.isa)),
      dtype_(conv.dtype),
      workers_(workers_for(conv, settings)),
      input_(kInput, {{conv.batch, conv.input.batch},
                      {conv.groups * conv.in_channels, conv.input.channel},
                      {conv.axes[0].input, conv.input.spatial[0]},
                      {conv.axes[1].input, conv.input.spatial[1]},
                      {conv.axes[2].input, conv.input.spatial[2]}}),
      weight_(kWeight, {{conv.groups, conv.weight_group},
                        {conv.out_channels, conv.weight.batch},
                        {conv.in_channels, conv.weight.channel},
                        {conv.axes[0].taps, conv.weight.spatial[0]},
                        {conv.axes[1].taps, conv.weight.spatial[1]},
                        {conv.axes[2].taps, conv.weight.spatial[2]}}),
      output_(kOutput, {{conv.batch, conv.output.batch},
                        {conv.groups * conv.out_channels, conv.output.channel},
                        {conv.axes[0].output, conv.output.spatial[0]},
                        {conv.axes[1].output, conv.output.spatial[1]},
                        {conv.axes[2].output, conv.output.spatial[2]}}) {}

std::optional<float> Counting::integer_weights(const Buffers& buffers, const Launch& launch) const {
  if (!samples_are_integers(weight_, buffers)) return {};
  const float largest = scan(weight_, buffers, launch, true);
  return largest < kInfinity ? std::optional(largest) : std::nullopt;
}

bool Counting::integer_operands(const Buffers& buffers, const Launch& launch) const {
  return samples_are_integers(input_, buffers) && samples_are_integers(output_, buffers) &&
         scan(input_, buffers, launch, true) < kInfinity &&
         scan(output_, buffers, launch, true) < kInfinity;
}

float Counting::largest_input(const Buffers& buffers, const Launch& launch) const {
  return scan(input_, buffers, launch, false);
}

double Counting::weight_size(const Buffers& buffers) const {
  double squares = 0, total = 0;
  float staged[kStretch];
  for (Index stretch = 0; stretch < weight_.stretches; ++stretch) {
    const Index count = load_stretch(weight_, buffers, stretch, kStretch, staged);
    // A sample will do.
    for (Index i = 0; i < count; i += 7, ++total) squares += 1.0 * staged[i] * staged[i];
  }
  return std::sqrt(squares / total);
}

Index Counting::load_stretch(const Values& values, const Buffers& buffers, Index stretch,
                             Index most, float* staged) const {
  const Dimension& row = values.dimensions[0];
  const Index per_row = ceil_div(row.count, kStretch), start = stretch % per_row * kStretch;
  Index offset = values.first + start * row.stride, rest = stretch / per_row;
  for (std::size_t d = 1; d < values.dimensions.size(); rest /= values.dimensions[d++].count) {
    offset += rest % values.dimensions[d].count * values.dimensions[d].stride;
  }
  const Index count = std::min(most, row.count - start);
  kernels_.load[static_cast<int>(dtype_)](
      static_cast<const char*>(buffers[values.buffer]) + offset * element_size(dtype_), staged,
      {1, count, 0, row.stride, 0, true});
  return count;
}

float Counting::scan_stretch(const Values& values, const Buffers& buffers, Index stretch,
                             Index most, bool integers) const {
  float staged[kStretch];
  return largest_magnitude(staged, load_stretch(values, buffers, stretch, most, staged), integers);
}

bool Counting::samples_are_integers(const Values& values, const Buffers& buffers) const {
  for (Index i = 0; i < std::min(kSamples, values.stretches); ++i) {
    const Index stretch = i * std::max<Index>(values.stretches / kSamples, 1);
    if (scan_stretch(values, buffers, stretch, kSampleLength, true) == kInfinity) return false;
  }
  return true;
}

float Counting::scan(const Values& values, const Buffers& buffers, const Launch& launch,
                     bool integers) const {
  std::atomic<float> largest = 0;
  const Index workers = std::clamp<Index>(values.stretches / kStretchesPerWorker, 1, workers_);
  for_each_task(launch, workers, values.stretches, [&](Index stretch, int) {
    float known = largest;
    if (known == kInfinity) return;
    const float found = scan_stretch(values, buffers, stretch, kStretch, integers);
    while (found > known && !largest.compare_exchange_weak(known, found)) continue;
  });
  return largest;
}

}  // namespace dilconv::cpu::tiled
