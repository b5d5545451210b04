// Unfolds staged windows into a matrix, and folds a matrix back into overlapping windows.
#pragma once

#include "cpu/conv/matrix/arguments.h"
#include "cpu/simd/convert.h"

namespace dilconv::cpu::DILCONV_TARGET {

// Lane i of the result is lane `from[i]` of `values`.
template <class Real>
DILCONV_INLINE Vec<Real> permute(Vec<Real> values, Mask<Real> from) {
#ifdef __clang__
  Vec<Real> result;
  DILCONV_UNROLL
  for (int i = 0; i < kLanes<Real>; ++i) result[i] = values[from[i]];
  return result;
#else
  return __builtin_shuffle(values, from);
#endif
}

// How one vector of columns is put together. Lane i is lane `from[i]` of load `load_of[i]`.
template <class Real>
struct VectorSources {
  Index offsets[kLanes<Real>], starts[kLanes<Real>];
  LaneOf<Mask<Real>> from[kLanes<Real>], load_of[kLanes<Real>];
  int loads = 0;

  // Lanes past the last column repeat it.
  DILCONV_INLINE VectorSources(const Offsets& columns, Index first) {
    for (int i = 0; i < kLanes<Real>; ++i) {
      offsets[i] = columns[std::min(first + i, columns.count - 1)];
      if (i == 0 || offsets[i] - starts[loads - 1] >= kLanes<Real>) starts[loads++] = offsets[i];
      from[i] = offsets[i] - starts[loads - 1];
      load_of[i] = loads - 1;
    }
  }
};

template <int Loads, class Real>
DILCONV_INLINE void gather_by_loads(const Gather<Real>& job, const VectorSources<Real>& sources,
                                    Real* target) {
  const auto from = load_raw<Mask<Real>>(sources.from);
  const auto load_of = load_raw<Mask<Real>>(sources.load_of);
  Index starts[Loads];
  std::copy_n(sources.starts, Loads, starts);
  for (Index r = 0; r < job.rows.count; ++r, target += job.pitch) {
    const Real* const row = job.source + job.rows[r];
    Vec<Real> value = permute<Real>(load(row + starts[0]), from);
    DILCONV_UNROLL
    for (int i = 1; i < Loads; ++i) {
      value = load_of == i ? permute<Real>(load(row + starts[i]), from) : value;
    }
    store(target, value);
  }
}

template <class Real>
DILCONV_INLINE void gather_vector(const Gather<Real>& job, Index first, Real* target) {
  constexpr int kCount = kLanes<Real>;
  const Index last = std::min(first + kCount, job.columns.count) - 1;
  if (const Index start = job.columns[first]; job.columns[last] - start == last - first) {
    for (Index r = 0; r < job.rows.count; ++r, target += job.pitch) {
      store(target, load(job.source + job.rows[r] + start));
    }
    return;
  }
  const VectorSources<Real> sources(job.columns, first);
  if constexpr (kCount > kMostGatherLoads) {
    if (sources.loads == 1) return gather_by_loads<1>(job, sources, target);
    if (sources.loads == 2) return gather_by_loads<2>(job, sources, target);
    if (sources.loads == 3) return gather_by_loads<3>(job, sources, target);
    if (sources.loads == 4) return gather_by_loads<4>(job, sources, target);
  }
  for (Index r = 0; r < job.rows.count; ++r, target += job.pitch) {
    const Real* const row = job.source + job.rows[r];
    Vec<Real> value{};
    DILCONV_UNROLL
    for (int i = 0; i < kCount; ++i) value[i] = row[sources.offsets[i]];
    store(target, value);
  }
}

// Row by row, since these rows may be a tensor's.
template <class Real>
DILCONV_INLINE void gather_adjacent(const Gather<Real>& job) {
  constexpr int kCount = kLanes<Real>;
  const Index columns = job.columns.count;
  for (Index r = 0; r < job.rows.count; ++r) {
    const Real* const row = job.source + job.rows[r] + job.columns.origin;
    Real* to = job.target + r * job.pitch;
    Index j = 0;
    for (Index end = job.panel; j + kCount <= columns; j += kCount, to += kCount) {
      store(to, load(row + j));
      if (j + kCount == end) end += job.panel, to += job.panel_pitch - job.panel;
    }
    if (j < columns) store(to, load(row + j, static_cast<int>(columns - j)));
  }
}

template <class Real>
void gather_matrix(const Gather<Real>& arguments) {
  const Gather<Real> job = arguments;  // A copy cannot alias the values.
  if (job.columns.adjacent()) return gather_adjacent(job);
  Real* panel = job.target;
  for (Index first = 0; first < job.columns.count; first += job.panel, panel += job.panel_pitch) {
    for (Index j = 0; j < std::min(job.panel, job.columns.count - first); j += kLanes<Real>) {
      gather_vector(job, first + j, panel + j);
    }
  }
}

template <class Real>
void scatter_add(const ScatterAdd<Real>& arguments) {
  const ScatterAdd<Real> job = arguments;
  for (Index r = 0; r < job.rows.count; ++r) {
    const Real* const values = job.values + r * job.pitch;
    Real* const window = job.target + job.rows[r];
    for (const ScatterPiece* piece = job.pieces; piece != job.pieces + job.piece_count; ++piece) {
      const Vec<Real> value = load(values + piece->column);
      Real* const target = window + piece->offset;
      store(target, load(target) + (first_lanes<Real>(piece->count) ? value : Vec<Real>{}));
    }
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
