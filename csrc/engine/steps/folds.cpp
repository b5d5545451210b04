// Steps that sum over axes: reductions, a norm's moments and the layer norm.
#include "cpu/runtime/moments.h"
#include "engine/planner.h"

namespace dilconv::engine {
namespace {

// Saved files hold these numbers.
enum class Reduction { sum, mean, max, min, argmax, argmin };

Reduction reduction_of(const Site& site) {
  return static_cast<Reduction>(site.number(0, 0, static_cast<Index>(Reduction::argmin)));
}

bool folds(const Site& site, int axis) {
  return site.number(1, 1, (1 << site.type(0).rank()) - 1) >> axis & 1;
}

Type infer_fold(const Site& site) {
  Shape shape = site.floats(0);
  int count = 0;
  for (int a = 0; a < std::ssize(shape); ++a) {
    if (!folds(site, a)) continue;
    site.require(shape[a] > 0, "there is nothing to fold");
    shape[a] = 1, ++count;
  }
  const bool locates = reduction_of(site) >= Reduction::argmax;
  site.require(count == 1 || (count > 1 && !locates), "it takes one axis");
  return {locates ? DType::int64 : DType::float32, shape};
}

// The folded axes go together where the innermost of them lies.
View plan_fold(const Site& site) {
  const View& given = site.view(0);
  const DimOrder memory = given.order();
  const auto is_folded = [&](int axis) { return folds(site, axis); };
  auto innermost = std::find_if(memory.rbegin(), memory.rend(),
                                [&](int a) { return is_folded(a) && given.shape[a] > 1; });
  const std::size_t end = innermost == memory.rend() ? 0 : memory.rend() - innermost;
  DimOrder order = memory;
  const auto first =
      std::stable_partition(order.begin(), order.begin() + end, std::not_fn(is_folded));
  Shape parts{1, 1, 1};
  for (auto axis = order.begin(); axis != order.end(); ++axis) {
    parts[axis < first ? 0 : axis < order.begin() + end ? 1 : 2] *= given.shape[*axis];
  }
  std::optional<View> source = given.permuted(order).reshaped(parts);
  const int last = parts[2] > 1 ? 2 : 1;
  if (!source || (parts[last] > 1 && source->strides[last] != 1)) {
    source = site.planner.as_dense(site, given, order).permuted(order).reshaped(parts);
  }
  const Reduction reduction = reduction_of(site);
  const cpu::Folding folding = reduction <= Reduction::mean ? cpu::Folding::sum
                               : reduction == Reduction::max || reduction == Reduction::argmax
                                   ? cpu::Folding::max
                                   : cpu::Folding::min;
  const View result = site.planner.scratch(site.result(), order);
  site.planner.add(
      site.index,
      cpu::plan_fold({parts[0], parts[1], parts[2], source->strides[0], source->strides[1], folding,
                      reduction == Reduction::mean, reduction >= Reduction::argmax},
                     site.planner.settings),
      {*source, result});
  return result;
}

// The result is the means and then the variances, each [sample][group].
Type infer_moments(const Site& site) {
  const Shape& shape = site.computed(0);
  site.require(shape.size() >= 3 && shape.size() <= 2 + kAxes && element_count(shape) > 0,
               "it takes 1 to 3 spatial axes");
  site.require(site.inputs() == 1, "it takes one input");
  const Index groups = site.number(0, 1, shape[1]);
  site.require(shape[1] % groups == 0, "the groups must divide the channels");
  return {DType::float32, {2, site.number(1, 0, 1) ? shape[0] : 1, groups}};
}

View plan_moments(const Site& site) {
  Planner& planner = site.planner;
  const Shape& shape = site.type(0).shape;
  const Index rows = site.result().shape[1], groups = site.result().shape[2], channels = shape[1];
  const View sums =
      planner.scratch({DType::uint8, {rows * channels, sizeof(cpu::Moments::Sums)}}, {0, 1});
  gather_moments(site, sums.place, rows);
  const View result = planner.scratch(site.result(), {0, 1, 2});
  const double count = element_count(shape) / rows / channels;
  const auto finish = [=](const Buffers& buffers, const Launch&) {
    auto* const means = static_cast<float*>(buffers[1]);
    cpu::Moments(buffers[0], rows, channels).write(groups, count, means, means + rows * groups);
  };
  planner.add(site.index, {"moments", "", "", 0, 0, finish}, {sums, result});
  return result;
}

Type infer_layer_norm(const Site& site) {
  const Shape& shape = site.floats(0);
  site.require(!shape.empty(), "it takes at least one axis");
  site.require(site.real(0) >= 0, "epsilon must not be negative");
  for (const Index i : {1, 2}) {
    site.require(!site.has(i) || site.floats(i) == Shape{shape.back()},
                 "a weight or bias has another size");
  }
  return {DType::float32, shape};
}

View plan_layer_norm(const Site& site) {
  Planner& planner = site.planner;
  const int last = site.result().rank() - 1;
  DimOrder order = site.view(0).order();
  std::erase(order, last);
  order.push_back(last);
  const Index width = site.result().shape.back();
  const Shape flat{element_count(site.result().shape) / width, width};
  std::optional<View> source = site.view(0).permuted(order).reshaped(flat);
  if (!source || source->strides[1] != 1)
    source = planner.as_dense(site, site.view(0), order).permuted(order).reshaped(flat);
  const View result = planner.scratch(site.result(), order);
  std::vector<View> buffers{*source, result};
  for (const Index i : {1, 2})
    buffers.push_back(site.has(i) ? planner.as_dense(site, site.view(i), {0}) : View{});
  Call& call = planner.add(site.index,
                           cpu::plan_layer_norm(flat[0], width, source->strides[0], width,
                                                site.real(0), planner.settings),
                           buffers);
  const auto shares = [&](const View& other) {
    return other.place.storage == source->place.storage;
  };
  if (source->place.bytes == 0 && source->is_dense({0, 1}) &&
      std::ranges::count_if(buffers, shares) == 1) {
    call.may_share = {result.place.storage, source->place.storage};
  }
  return result;
}

}  // namespace

const StepRule kFold{infer_fold, plan_fold}, kNormMoments{infer_moments, plan_moments},
    kLayerNorm{infer_layer_norm, plan_layer_norm};

}  // namespace dilconv::engine
