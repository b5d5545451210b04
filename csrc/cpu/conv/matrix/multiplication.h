// The product of two Operands along their depth, cut up to suit the core's cache.
//
// One operand is held: for each chunk of the depth, all its lines are made ready at once. The other
// is streamed past it, a few lines at a time. Each is read in place where the kernel can do that
// well, and is otherwise packed just before its use.
#pragma once

#include "cpu/conv/matrix/unfolding.h"

namespace dilconv::cpu {

struct ProductForm {
  bool held_rows;       // the result is [held][streamed], or else [streamed][held]
  bool inner_products;  // vectors run along the depth, or else along a row of the result

  bool vectors_of_held() const { return !inner_products && !held_rows; }
  bool vectors_of_streamed() const { return !inner_products && held_rows; }
};

// How many lines of `depth` values fill this share of the level 2 cache. A product reads them at a
// rate that the next cache could not keep up.
template <class Real>
double level2_room(const Conv& conv, double share, Index depth = 1) {
  return share * std::min(core_cache_bytes(conv.caches), 0.88 * conv.caches.level2) /
         (depth * sizeof(Real));
}

template <class Real>
class Multiplication {
 public:
  struct Result {
    Real* data;
    Index pitch;
    bool accumulate = false;
    std::optional<TileScaling<Real>> scaling{};  // whose channels are the streamed lines
    Activation activation = Activation::none;    // follows the scaling
    Real slope = 0;
    bool padded = true;  // its rows, to whole vectors
  };

  // How many held lines suit the cache.
  static double most_held(const Driver<Real>& driver, ProductForm form, Index depth);
  // How many lines a panel of packed vectors holds.
  static Index panel_width(const Kernels<Real>& kernels, Index lines);
  // What pack() makes of `lines` by `depth` values at `data`, and the room that they take.
  static Operand packed(const Real* data, Index lines, Index depth, Index panel, bool far);
  static Index packed_size(Index lines, Index depth, Index panel);
  // Copies an operand in panels or, with a `panel` of 0, line by line.
  static void pack(const Kernels<Real>& kernels, const Operand& operand, Index panel, Real* target);

  Multiplication() = default;
  // No operand given to run() has more lines or depth than these.
  Multiplication(Driver<Real>& driver, ProductForm form, const Operand& held,
                 const Operand& streamed);

  // Of a run() on those operands, once their values are in the core's cache.
  double cycles() const { return cycles_; }
  Index depth_chunk() const { return depth_; }
  // Lists the part of a streamed operand that run() will start with.
  void anticipate(Lookahead& lookahead, const Operand& streamed) const;
  // Works through `later` as it goes.
  void run(const Driver<Real>& driver, const Launch& launch, int worker, const Operand& held,
           const Operand& streamed, Result result, Lookahead& later) const;

 private:
  // How the kernel takes an operand: values broadcast, vectors of lines, or vectors of depth.
  enum class Role { broadcast, vectors, depth_vectors };
  // Where the kernel reads it: in place, or in a copy whose lines or depth are adjacent.
  enum class Access { in_place, panels, lines_adjacent, depth_adjacent };
  struct Ready {
    const Real* data;
    Index line_pitch, step;  // for vectors, the pitch is a panel's
  };

  Access access(const Operand& operand, Role role) const;
  Ready prepare(const Kernels<Real>& kernels, const Operand& operand, Role role,
                Real* buffer) const;
  double preparing_cycles(const Kernels<Real>& kernels, const Operand& operand, Role role) const;
  double kernel_cycles(const Kernels<Real>& kernels, double rows, double columns,
                       double depth) const;

  ProductForm form_{};
  Role held_role_{}, streamed_role_{};
  Index lanes_ = 0, near_values_ = 0;
  Index depth_ = 0, width_ = 0, multiple_ = 0;  // of a streamed part
  bool few_held_ = false;  // so that the streamed operand's memory sets the pace
  double cycles_ = 0;
  Slot<Real> held_buffer_, streamed_buffer_;
  Slot<Lookahead::Entry> soon_storage_;
};

}  // namespace dilconv::cpu
