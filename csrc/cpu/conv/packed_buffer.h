// Where a driver keeps a weight that it rearranges whole: in the workspace, filled on every run,
// or with a frozen weight in the caller's kPackedWeight, filled once.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>

#include "core/conv_problem.h"
#include "cpu/runtime/workspace.h"

namespace dilconv::cpu {

// For a plan that another runs in its own place, and which so cannot offer a WeightPacking.
inline Settings without_freezing(Settings settings) {
  settings.frozen = false;
  return settings;
}

// Multiplying by a subnormal number takes many processors a hundred cycles.
template <class Real>
void flush_subnormals(Real* values, Index count) {
  for (Index i = 0; i < count; ++i) {
    values[i] = std::abs(values[i]) < std::numeric_limits<Real>::min() ? 0 : values[i];
  }
}

template <class Real>
class PackedBuffer {
 public:
  // `layout` lists every number that decides the arrangement, besides the weight's own shape.
  // Without `holds_reals` the values are words of narrower numbers.
  void reserve(Index count, const Settings& settings, Workspace& workspace,
               std::vector<Index> layout, bool holds_reals = true) {
    bytes_ = count * sizeof(Real);
    frozen_ = settings.frozen && bytes_ <= settings.most_packed_bytes;
    if (!frozen_) slot_ = workspace.shared<Real>(count);
    layout_ = std::move(layout);
    holds_reals_ = holds_reals;
  }

  bool frozen() const { return frozen_; }
  std::size_t bytes() const { return bytes_; }
  Real* at(const Buffers& buffers, const Workspace& workspace, const Launch& launch) const {
    return frozen_ ? static_cast<Real*>(buffers[kPackedWeight]) : workspace.at(slot_, launch);
  }

  // Has `fill` called before each run of `plan`, or offers it as the plan's packing.
  void attach(Plan& plan, Step fill) const {
    if (bytes_ == 0) return;
    if (!frozen_) {
      plan.run = [fill = std::move(fill), run = std::move(plan.run)](const Buffers& buffers,
                                                                     const Launch& launch) {
        fill(buffers, launch);
        run(buffers, launch);
      };
      return;
    }
    plan.packing = {bytes_, plan.algorithm + " " + std::to_string(bytes_),
                    [fill = std::move(fill), bytes = bytes_, flushes = holds_reals_](
                        const Buffers& buffers, const Launch& launch) {
                      auto* const values = static_cast<Real*>(buffers[kPackedWeight]);
                      std::memset(values, 0, bytes);
                      fill(buffers, launch);
                      if (flushes) flush_subnormals(values, bytes / sizeof(Real));
                    }};
    for (const Index number : layout_) plan.packing.layout += " " + std::to_string(number);
  }

 private:
  std::size_t bytes_ = 0;
  bool frozen_ = false, holds_reals_ = true;
  Slot<Real> slot_;
  std::vector<Index> layout_;
};

}  // namespace dilconv::cpu
