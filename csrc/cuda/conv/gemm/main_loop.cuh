// The main loop of "implicit_gemm": two to four stages of asynchronous copies feed a Tile, whose
// sums then pass through a Slab.
//
// A pass supplies the rest through its Loader, which a block builds from its number:
//   steps()              how many stages deep its sums are
//   load(stage)          starts copying the next stage
//   begin_stores(table)  may fill kTableBytes; says whether the result is contiguous along rows
//   store(slab, column)  the epilogue of the slab that starts at a column of the tile
#pragma once

#include "cuda/conv/gemm/slab.cuh"
#include "cuda/conv/geometry.h"
#include "cuda/conv/pipeline.h"
#include "cuda/divisor.cuh"

namespace dilconv::cuda {

template <class Product>
constexpr int kStagesBytes =
    std::min(kMostSharedBytes / Product::kStageBytes, 4) * Product::kStageBytes;

// kBytes is a parameter so that it shows in the kernel's symbol, for benchmarks/sass.py.
template <class Loader, int kBytes = kStagesBytes<typename Loader::Product>>
struct Gemm {
  using Product = typename Loader::Product;
  using Sum = typename Product::Sum;
  static constexpr int kThreads = kGemmThreads;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kSharedBytes = kBytes;
  static constexpr int kStages = kSharedBytes / Product::kStageBytes;
  static constexpr int kSlabBytes = Slab<Product>::kSums * sizeof(Sum);
  static_assert(kStages >= 2 && kSlabBytes + Loader::kTableBytes <= kSharedBytes);
  // Full float32 sums in two levels, or long ones would miss its accuracy.
  static constexpr bool kTwoLevels = !Product::kTensorCores && std::is_same_v<Sum, float>;
  static constexpr int kStepsPerLevel = 64;

  typename Loader::Arguments arguments;

  DILCONV_DEVICE void operator()(Index block) const {
    char* stages = shared_memory<char>();
    const auto stage = [&](unsigned step) {
      return stages + step % kStages * Product::kStageBytes;
    };
    Loader loader(arguments, static_cast<int>(block));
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
    if (kTwoLevels) Product::each([&](int r, int c) { tile.sum(r, c) += earlier.sum(r, c); });
    sync_block();
    const Slab<Product> slab(loader.begin_stores(stages + kSlabBytes));
    DILCONV_NO_UNROLL
    for (int first = 0; first < Product::kColumns; first += Slab<Product>::kColumns) {
      if (first > 0) sync_block();
      if (Product::warp_column() / Slab<Product>::kColumns == first / Slab<Product>::kColumns) {
        slab.write(tile);
      }
      sync_block();
      loader.store(slab, first);
    }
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
  constexpr double kRequestCycles = Product::kTensorCores ? 0 : 140;
  constexpr double kCacheBytesPerCycle = 40;
  const double step =
      std::max(kGemmRows * Product::kColumns * Product::kDepth / kProductsPerCycle + kRequestCycles,
               Product::kStageBytes / kCacheBytesPerCycle);
  return (steps + 3) * step + 10.0 * Product::kColumns;
}

// Activations must be channels-last in whole aligned chunks, except for int8.
void add_gemm_forward_plans(std::vector<Plan>& plans, const Pipeline& start,
                            const ConvProblem& problem, bool tf32);
void add_gemm_weight_grad_plans(std::vector<Plan>& plans, const Pipeline& start,
                                const ConvProblem& problem, bool tf32);

}  // namespace dilconv::cuda
