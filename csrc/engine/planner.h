// Makes a Schedule. It first finds every value's shape, then goes through the steps again to give
// each result a layout and a place, and to choose its kernels.
#pragma once

#include <map>

#include "engine/schedule.h"

namespace dilconv::engine {

class Planner;

struct Type {
  DType dtype;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
};

// One step, with checked access to its arguments.
class Site {
 public:
  Site(Planner& planner, Index index);

  Index inputs() const { return step.inputs.size(); }
  bool has(Index input) const { return input < inputs() && step.inputs[input] >= 0; }
  Index value(Index input) const;
  const Type& type(Index input) const;
  // The shape of an input that must be float32.
  const Shape& floats(Index input) const;
  // Of one that may be a half type too, which is computed in float32.
  const Shape& computed(Index input) const;
  // In the second round.
  const View& view(Index input) const;
  const Type& result() const;

  Index number(Index i, Index least, Index most) const;
  int axis(Index i, const Type& of) const { return static_cast<int>(number(i, 0, of.rank() - 1)); }
  Index size(Index i) const;
  Shape sizes(Index first, Index count) const;
  Shape sizes() const { return sizes(0, step.sizes.size()); }
  double real(Index i) const;
  void require(bool holds, const std::string& what) const;

  Planner& planner;
  const Index index;
  const Step& step;
};

struct StepRule {
  Type (*infer)(const Site&);
  // Adds the calls, and returns where the result lies. Not called for an empty result.
  View (*plan)(const Site&);
};
// In steps/.
extern const StepRule kPermute, kSlice, kReshape, kExpand, kUnfold, kConcatenate, kConvolve, kPool,
    kMap, kConvert, kFold, kNormMoments, kLayerNorm, kResize, kLookup, kCount, kRecur, kFourier,
    kNoise, kTake, kWeightGrad;

// A convolution, or its weight gradient, whose kernel is chosen once all are known, and the packing
// budget is shared out.
struct Convolution {
  Index step;
  Arguments arguments;
  std::map<std::string, View> views;  // by the argument's name
  Index weight = -1;                  // the constant, if it is one
  std::vector<Plan> offers{};
  Place moments{};
  Index moment_rows = 0;
  std::size_t call = 0;  // and the next, which is for a pass of the moments' own
  double cost = 0;
};

class Planner {
 public:
  Planner(const Program&, std::span<const View> inputs, const Conditions&, PackingBudgets&);
  void plan(Schedule&);

  // Where the step's result is to be written: in this order, unless it belongs in an output or a
  // concatenation that has one already.
  View place(const Site& site, const DimOrder& order) {
    return place(value_of(site.index), order, 0);
  }
  View scratch(const Type&, const DimOrder&);
  // The view itself, or else a copy.
  View as_dense(const Site&, const View&, const DimOrder&);
  View as_plain(const Site& site, const View& view) {
    return view.is_plain() ? view : as_dense(site, view, memory_order(view.rank(), false));
  }
  void copy(Index step, const View& from, const View& to);
  // The buffers are these views, in order.
  Call& add(Index step, Plan, const std::vector<View>&);

  Index value_of(Index step) const { return program.first_result() + step; }
  // The step that makes a value, if one does.
  const Step* writer(Index value) const {
    return value < program.first_result() ? nullptr
                                          : &program.steps[value - program.first_result()];
  }

  const Program& program;
  const Conditions& conditions;
  const Settings& settings = conditions.settings;
  PackingBudgets& budgets;
  std::vector<Index> sizes;
  std::vector<Type> types;
  std::vector<std::optional<View>> views;
  std::vector<std::vector<Index>> readers;  // steps, by value. An output counts as step -1
  std::vector<Call> calls;
  std::vector<Convolution> convolutions;
  std::map<std::string, std::vector<Plan>> offers;  // of the convolutions so far, since many repeat

 private:
  View place(Index value, const DimOrder& order, int depth);
  bool has_destination(Index value, int depth) const;
  // `wish` is its order, unless that is settled.
  View output(std::size_t number, const DimOrder& wish);

  int first_scratch_;
  std::vector<std::size_t> scratch_bytes_;
  std::vector<DimOrder> output_orders_;
};

Call call_of(BoundPlan, Note);

// steps/convolve.cpp. Chooses the kernel of each of the planner's convolutions.
void finish_convolutions(Planner&);
// The plan that the conditions choose for one, within its budget.
BoundPlan bind_convolution(Planner&, Convolution&, const Settings&, Note&);
// Has the convolution that wrote the step's input, if one did, gather its Moments in `sums`, or
// else adds a call that does. `sums` has so many rows.
void gather_moments(const Site&, Place sums, Index rows);

// steps/strips.cpp. Joins chains of the planner's convolutions where that is cheaper.
void join_in_strips(Planner&);

}  // namespace dilconv::engine
