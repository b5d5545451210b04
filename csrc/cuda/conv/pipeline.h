// Builds a plan from a sequence of kernel launches, and estimates their time.
#pragma once

#include <algorithm>
#include <bit>

#include "core/plan.h"
#include "cuda/elements.h"

namespace dilconv::cuda {

// What a launch asks of the GPU. `cycles` is the time of one multiprocessor that a block uses up.
struct Load {
  double blocks = 0;
  double cycles = 0;
  double bytes = 0;
};

// A place in the workspace.
template <class T>
struct Scratch {
  std::size_t offset = 0;

  T* in(const Launch& launch) const {
    return reinterpret_cast<T*>(static_cast<char*>(launch.workspace) + offset);
  }
};

class Pipeline {
 public:
  // A step may point a buffer at a copy that it made, for the steps that follow.
  using Step = std::function<void(Buffers&, const Launch&)>;

  explicit Pipeline(const Settings& settings) : multiprocessors_(settings.multiprocessors) {}

  int multiprocessors() const { return multiprocessors_; }

  template <class T>
  Scratch<T> reserve(Index count) {
    const Scratch<T> scratch{static_cast<std::size_t>(round_up(workspace_, kWorkspaceAlignment))};
    workspace_ = scratch.offset + count * sizeof(T);
    return scratch;
  }

  double seconds(const Load& load) const;
  void add(const Load& load, Step step);
  Plan finish(std::string algorithm, std::string variant = "") const;

 private:
  int multiprocessors_;
  std::size_t workspace_ = 0;
  double cost_ = 0;
  std::vector<Step> steps_;
};

// Calls visit(T{}) with the element type of a float dtype.
template <class Visit>
auto with_float_type(DType dtype, Visit visit) {
  if (dtype == DType::float32) return visit(float{});
  if (dtype == DType::bfloat16) return visit(BFloat16{});
  if (dtype == DType::float16) return visit(Float16{});
  return visit(double{});
}

template <class Visit>
auto with_float_or_int8_type(DType dtype, Visit visit) {
  return dtype == DType::int8 ? visit(std::int8_t{}) : with_float_type(dtype, visit);
}

// The exponent of the least power of two that holds `count`, or `limit` if that is smaller.
inline int shift_to_hold(Index count, Index limit) {
  return std::bit_width(static_cast<std::uint64_t>(std::min(count, limit) - 1));
}

}  // namespace dilconv::cuda
