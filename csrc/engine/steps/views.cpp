// Steps that only rearrange elements. Most cost nothing.
#include <utility>

#include "engine/planner.h"

namespace dilconv::engine {
namespace {

DimOrder axes_of(const Site& site) { return {site.step.numbers.begin(), site.step.numbers.end()}; }

Type infer_permute(const Site& site) {
  site.require(site.inputs() == 1, "it takes one input");
  Type result = site.type(0);
  for (int a = 0; a < result.rank(); ++a)
    result.shape[a] = site.type(0).shape[site.axis(a, result)];
  site.require(std::ranges::is_permutation(axes_of(site), memory_order(result.rank(), false)),
               "it must list each axis once");
  return result;
}

View plan_permute(const Site& site) { return site.view(0).permuted(axes_of(site)); }

Type infer_slice(const Site& site) {
  Type result = site.type(0);
  Index& size = result.shape[site.axis(0, result)];
  const double start = site.size(0), count = site.size(1);
  const double last = start + (count - 1) * site.number(1, -kLargestSize, kLargestSize);
  site.require(count == 0 || (std::min(start, last) >= 0 && std::max(start, last) < size),
               sentence("it reaches outside shape ", text_of(result.shape)));
  size = site.size(1);
  return result;
}

View plan_slice(const Site& site) {
  return site.view(0).sliced(site.step.numbers[0], site.size(0), site.size(1),
                             site.step.numbers[1]);
}

Type infer_reshape(const Site& site) {
  const Shape shape = site.sizes(), &given = site.type(0).shape;
  site.require(element_count(shape) == element_count(given),
               sentence("shape ", text_of(given), " does not fill ", text_of(shape)));
  return {site.type(0).dtype, shape};
}

View plan_reshape(const Site& site) {
  const View& source = site.view(0);
  const Shape& shape = site.result().shape;
  if (const std::optional<View> view = source.reshaped(shape)) return *view;
  // The copy goes straight to where the result belongs if that has a view of the source's shape.
  const View result = site.planner.place(site, memory_order(shape.size(), false));
  if (const std::optional<View> target = result.reshaped(source.shape)) {
    site.planner.copy(site.index, source, *target);
    return result;
  }
  site.planner.copy(
      site.index,
      *site.planner.as_dense(site, source, memory_order(source.rank(), false)).reshaped(shape),
      result);
  return result;
}

Type infer_expand(const Site& site) {
  const Shape shape = site.sizes(), &given = site.type(0).shape;
  const auto fits = [](Index from, Index to) { return from == to || from == 1; };
  site.require(shape.size() >= given.size() &&
                   std::equal(given.rbegin(), given.rend(), shape.rbegin(), fits),
               sentence("shape ", text_of(given), " does not expand to ", text_of(shape)));
  return {site.type(0).dtype, shape};
}

View plan_expand(const Site& site) { return site.view(0).expanded(site.result().shape); }

Type infer_unfold(const Site& site) {
  Type result = site.type(0);
  const int axis = site.axis(0, result);
  const Index window = site.number(1, 1, kLargestSize);
  site.require(window <= result.shape[axis],
               sentence("a window of ", window, " is longer than shape ", text_of(result.shape)));
  result.shape[axis] = (result.shape[axis] - window) / site.number(2, 1, kLargestSize) + 1;
  result.shape.push_back(window);
  return result;
}

View plan_unfold(const Site& site) {
  const int axis = site.step.numbers[0];
  View view = site.view(0).sliced(axis, 0, site.result().shape[axis], site.step.numbers[2]);
  view.shape.push_back(site.step.numbers[1]);
  view.strides.push_back(site.view(0).strides[axis]);
  return view;
}

Type infer_concatenate(const Site& site) {
  Type result = site.type(0);
  const int axis = site.axis(0, result);
  for (Index i = 1; i < site.inputs(); ++i) {
    Type part = site.type(i);
    const Index size =
        part.rank() == result.rank() ? std::exchange(part.shape[axis], result.shape[axis]) : 0;
    site.require(part.dtype == result.dtype && part.shape == result.shape,
                 sentence("shapes ", text_of(site.type(0).shape), " and ",
                          text_of(site.type(i).shape), " do not join"));
    result.shape[axis] += size;
    element_count(result.shape);
  }
  return result;
}

// Parts that were written in place need no copy.
View plan_concatenate(const Site& site) {
  const int axis = site.step.numbers[0];
  Index largest = 0;
  for (Index i = 1; i < site.inputs(); ++i) {
    const auto weight = [&](Index part) {
      return site.view(part).is_plain() * site.view(part).shape[axis];
    };
    if (weight(i) > weight(largest)) largest = i;
  }
  const View result = site.planner.place(site, site.view(largest).order());
  for (Index i = 0, start = 0; i < site.inputs(); start += site.view(i++).shape[axis]) {
    site.planner.copy(site.index, site.view(i),
                      result.sliced(axis, start, site.view(i).shape[axis]));
  }
  return result;
}

}  // namespace

const StepRule kPermute{infer_permute, plan_permute}, kSlice{infer_slice, plan_slice},
    kReshape{infer_reshape, plan_reshape}, kExpand{infer_expand, plan_expand},
    kUnfold{infer_unfold, plan_unfold}, kConcatenate{infer_concatenate, plan_concatenate};

}  // namespace dilconv::engine
