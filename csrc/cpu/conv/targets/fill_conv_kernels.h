// Builds the current target's kernel tables.
#pragma once

#include "cpu/conv/depthwise/row_kernel.h"
#include "cpu/conv/grouped/lane_product_kernel.h"
#include "cpu/conv/grouped/regroup_kernel.h"
#include "cpu/conv/matrix/dot_kernel.h"
#include "cpu/conv/matrix/gather_kernel.h"
#include "cpu/conv/narrow/row_products_kernel.h"
#include "cpu/conv/product/packed_words_kernel.h"
#include "cpu/conv/staging/copy_kernel.h"
#include "cpu/conv/staging/epilogue_kernel.h"
#include "cpu/conv/staging/moments_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET {

template <class Stored>
void add_copies(Kernels<RealOf<Stored>>& table, DType dtype) {
  table.load[static_cast<int>(dtype)] = load_patch<Stored>;
  table.store[static_cast<int>(dtype)] = store_patch<Stored>;
  table.finish[static_cast<int>(dtype)] = finish<Stored>;
}

template <class Real, int... Form>
void add_depthwise(Kernels<Real>& table, std::integer_sequence<int, Form...>) {
  ((table.depthwise[0][Form] = depthwise_rows<false, Form, Real>), ...);
  ((table.depthwise[1][Form] = depthwise_rows<true, Form, Real>), ...);
}

inline void add_typed_kernels(Kernels<double>& table) { add_copies<double>(table, DType::float64); }

inline void add_typed_kernels(Kernels<float>& table) {
  add_copies<float>(table, DType::float32);
  add_copies<BFloat16>(table, DType::bfloat16);
  add_copies<Float16>(table, DType::float16);
  add_copies<std::int8_t>(table, DType::int8);
  table.add_moments[0] = add_cell_moments;
  table.add_moments[1] = add_plane_moments;
  table.int8_pairs = packed_multiplier<Int8Pairs>();
#if defined(DILCONV_AVX512) || defined(DILCONV_NEON)
  table.int8_dot = packed_multiplier<Int8Dot>();
#endif
#ifdef DILCONV_AVX512
  table.bfloat16_dot = packed_multiplier<BFloat16Dot>();
#endif
}

template <class Real>
Kernels<Real> make_table() {
  Kernels<Real> table;
  table.lanes = kLanes<Real>;
  table.product_vectors = kProductVectors;
  table.row_tile = kRowTile;
  table.plain.multiply = multiply<PlainArithmetic<Real>, Real>;
  table.row_products = row_products<Real>;
  table.dot_matrices = dot_matrices<Real>;
  table.gather = gather_matrix<Real>;
  table.scatter_add = scatter_add<Real>;
  table.multiply_lanes = multiply_lanes<Real>;
  table.regroup = regroup<Real>;
  add_depthwise(table, std::make_integer_sequence<int, kDepthwiseForms>{});
  table.transform_input = transform_input<Real>;
  table.affine = affine<Real>;
  table.activate = activate<Real>;
  table.activate_rows = activate_rows<Real>;
  table.add_rows = add_rows<Real>;
  table.zero = zero<Real>;
  add_typed_kernels(table);
  return table;
}

template <class Real>
const Kernels<Real>& kernels() {
  static const Kernels<Real> table = make_table<Real>();
  return table;
}

template const Kernels<float>& kernels();
template const Kernels<double>& kernels();

}  // namespace dilconv::cpu::DILCONV_TARGET
