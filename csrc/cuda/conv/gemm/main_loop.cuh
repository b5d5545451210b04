// The main loop of "implicit_gemm": three stages of asynchronous copies feed a Tile, whose sums
// then pass through shared memory so that they can be stored in any order.
//
// A pass supplies the rest through its Loader, which a block builds from its number:
//   steps()      how many stages deep its sums are
//   load(stage)  starts copying the next stage
//   store(sums)  the epilogue, given sums(row, column)
#pragma once

#include "cuda/conv/gemm/tile.cuh"
#include "cuda/conv/geometry.h"
#include "cuda/conv/pipeline.h"
#include "cuda/divisor.cuh"

namespace dilconv::cuda {

template <class Loader>
struct Gemm {
  static constexpr int kThreads = kGemmThreads;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kStages = 3;
  using Product = typename Loader::Product;
  using Sum = typename Product::Sum;
  static constexpr int kPitch = Product::kColumns + 1;
  static constexpr int kSharedBytes = kStages * Product::kStageBytes + Loader::kTableBytes;
  static_assert(kSharedBytes <= kMostSharedBytes);
  static_assert(kGemmRows * kPitch * sizeof(Sum) <= kStages * Product::kStageBytes);
  // Full float32 sums in two levels, or long ones would miss its accuracy.
  static constexpr bool kTwoLevels = !Product::kTensorCores && std::is_same_v<Sum, float>;
  static constexpr int kStepsPerLevel = 32;

  typename Loader::Arguments arguments;

  DILCONV_DEVICE void operator()(Index block) const {
    char* stages = shared_memory<char>();
    const auto stage = [&](int step) { return stages + step % kStages * Product::kStageBytes; };
    Loader loader(arguments, static_cast<int>(block), stages + kStages * Product::kStageBytes);
    const int steps = loader.steps();
    Product tile, earlier;
    DILCONV_NO_UNROLL
    for (int step = 1 - kStages; step < steps; ++step) {
      wait_for_copies<kStages - 2>();
      sync_block();  // this step's stage is whole, and the last step's is free
      if (step + kStages - 1 < steps) loader.load(stage(step + kStages - 1));
      commit_copies();
      if (step < 0) continue;
      tile.accumulate(stage(step));
      if (kTwoLevels && (step + 1) % kStepsPerLevel == 0) {
        Product::each([&](int r, int c) {
          earlier.sum(r, c) += tile.sum(r, c);
          tile.sum(r, c) = 0;
        });
      }
    }
    sync_block();
    Sum* sums = shared_memory<Sum>();
    Product::each([&](int r, int c) {
      if (kTwoLevels) tile.sum(r, c) += earlier.sum(r, c);
      sums[Product::row(r) * kPitch + Product::column(c)] = tile.sum(r, c);
    });
    sync_block();
    loader.store([&](int row, int column) { return sums[row * kPitch + column]; });
  }
};

// A coordinate that marks a row past the end: nothing reaches the input from here.
constexpr int kNowhere = -(1 << 30);

// A box of taps or of outputs.
struct Box {
  int begin[kAxes], end[kAxes];

  DILCONV_DEVICE int size(int a) const { return end[a] - begin[a]; }
  DILCONV_DEVICE int volume() const { return size(0) * size(1) * size(2); }
};

// The least box that holds the row-major positions from `first` to `last`.
DILCONV_DEVICE Box bounding_box(int first, int last, const Divisor (&size)[kAxes]) {
  Box box;
  DILCONV_UNROLL
  for (int a = kAxes - 1; a >= 0; --a) {
    const int low = size[a].peel(first), high = size[a].peel(last);
    box.begin[a] = first == last ? low : 0;
    box.end[a] = first == last ? high + 1 : size[a].value();
  }
  return box;
}

// The taps that reach the input from somewhere in a box of outputs, or the other way round.
template <bool kFindTaps>
DILCONV_DEVICE Box live_partners(const Geometry& g, const Box& given) {
  Box box;
  DILCONV_UNROLL
  for (int a = 0; a < kAxes; ++a) {
    const CompactAxis& axis = g.axes[a];
    const int given_step = kFindTaps ? axis.stride : axis.dilation;
    const Range live = steps_inside(
        (given.end[a] - 1) * given_step - axis.pad, kFindTaps ? axis.dilation : axis.stride,
        kFindTaps ? axis.taps : axis.output, axis.input + (given.size(a) - 1) * given_step);
    box.begin[a] = static_cast<int>(live.begin);
    box.end[a] = static_cast<int>(live.end);
  }
  return box;
}

// Calls visit(std::type_identity<Tile<...>>{}) for each one that is compiled for T and allowed.
template <class T, bool kTransposed, class Visit>
void for_each_tile(bool tf32, Visit visit) {
  const auto offer = [&]<bool kTensorCores, int... kColumns>() {
    (visit(std::type_identity<Tile<T, kTensorCores, kColumns, kTransposed>>{}), ...);
  };
  if constexpr (std::is_same_v<T, double>) {
    offer.template operator()<false, 32>();
  } else {
    if constexpr (std::is_same_v<T, float>) offer.template operator()<false, 32, 64>();
    if (tf32 || !std::is_same_v<T, float>) offer.template operator()<true, 32, 64, 128>();
  }
}

template <class Product>
Plan finish_gemm(const Pipeline& pipeline) {
  const bool tf32 = std::is_same_v<typename Product::Element, float>;
  const std::string unit = !Product::kTensorCores ? "fma " : tf32 ? "tf32 " : "mma ";
  return pipeline.finish("implicit_gemm", unit + "128x" + std::to_string(Product::kColumns));
}

// A block is bound by its multiplications or by its reads from the second-level cache. Tensor cores
// work on while the next stage is requested; plain FMAs wait for those instructions.
template <class Product>
double gemm_cycles(double steps) {
  constexpr double kProductsPerCycle =
      (Product::kTensorCores ? 2560.0 : 460.0) / sizeof(typename Product::Element);
  constexpr double kRequestCycles = Product::kTensorCores ? 0 : 270;
  constexpr double kCacheBytesPerCycle = 40;
  const double step =
      std::max(kGemmRows * Product::kColumns * Product::kDepth / kProductsPerCycle + kRequestCycles,
               (kGemmRows + Product::kColumns) * kLineBytes / kCacheBytesPerCycle);
  return (steps + 2) * step + 20.0 * Product::kColumns;
}

// Activations must be channels-last in whole aligned chunks, except for int8.
void add_gemm_forward_plans(std::vector<Plan>& plans, const Pipeline& start,
                            const ConvProblem& problem, bool tf32);
void add_gemm_weight_grad_plans(std::vector<Plan>& plans, const Pipeline& start,
                                const ConvProblem& problem, bool tf32);

}  // namespace dilconv::cuda
