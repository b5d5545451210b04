// Builds the current target's table of tile kernels.
#pragma once

#include "cpu/conv/fft/sliding_kernel.h"
#include "cpu/conv/fft/transform_kernel.h"
#include "cpu/conv/tiled/magnitude_kernel.h"
#include "cpu/conv/winograd/transform_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET {

inline tiled::TileKernels make_tile_kernels() {
  using namespace tiled;
  TileKernels table;
  add_transforms(table);
  table.halving[3] = halving_transform<3>;
  table.halving[4] = halving_transform<4>;
  table.fft[kFromInput] = fft_transform<kFromInput>;
  table.fft[kFromWeight] = fft_transform<kFromWeight>;
  table.fft[kFromOutput] = fft_transform<kFromOutput>;
  table.fft[kToWeight] = fft_transform<kToWeight>;
  table.fft[kToOutput] = fft_transform<kToOutput>;
  table.slide_product = slide_product;
  table.measure_cells = measure_cells;
  table.measure_columns = measure_columns;
  table.extremes = extremes;
  return table;
}

const tiled::TileKernels& tile_kernels() {
  static const tiled::TileKernels table = make_tile_kernels();
  return table;
}

}  // namespace dilconv::cpu::DILCONV_TARGET
