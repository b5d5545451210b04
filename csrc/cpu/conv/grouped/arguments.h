// What the grouped algorithm's kernels take.
#pragma once

#include "cpu/conv/conv_kernels.h"

namespace dilconv::cpu {

// A product in which each lane is a group of its own. For each row r and column j,
//   vector j of c[r.c] (+)= the sum over steps s of (vector a[r.a + s.a]) * (vector j of b[s.c]).
// It is repeated for `sets` vectors of groups, which are `a_set` apart in `a` and `columns` vectors
// apart in `b` and `c`.
template <class Real>
struct LaneProduct {
  const Real* a;
  const Real* b;
  Real* c;
  const RowPair* rows = nullptr;
  const RowPair* steps = nullptr;
  Index row_count = 0, step_count = 0;
  Index columns, sets, a_set;
  bool accumulate = false;
  bool fetches_ahead = false;                  // of `a`, with one channel a group
  const TileScaling<Real>* scaling = nullptr;  // only with one column
  Lookahead* lookahead;
};

constexpr int kMostGroupChannels = 16;

// Reorders the channels of cells, which may be in place. A set is one vector of groups of
// `channels` each: [group][channel] as in a tensor, or [channel][group] as a LaneProduct takes it.
template <class Real>
struct Regrouping {
  const Real* source;
  Real* target;
  Index cells, source_pitch, target_pitch;
  Index sets, channels;
  bool to_lanes;
};

}  // namespace dilconv::cpu
