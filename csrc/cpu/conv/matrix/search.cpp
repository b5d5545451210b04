// The matrix algorithm: a convolution as one plain product of its weight and its unfolded windows,
// with taps and channels as a single index. This is the search for the product's form.
#include "cpu/conv/matrix/passes.h"

namespace dilconv::cpu {
namespace {

constexpr Index kMostTaps = 4096, kMostTerms = 1 << 16;
constexpr double kMostWorkerBytes = 4 * kMiB, kMostProductBytes = 8 * kMiB;

const char* refusal(const Conv& conv) {
  if (conv.dtype == DType::int8) return "int8";
  if (conv.taps() > kMostTaps) return "more than 4096 taps";
  if (!conv.transposes && conv.in_channels > kMostTerms / conv.taps()) {
    return "more than 65536 weights for an output channel";
  }
  if (conv.transposes && conv.dilated()) return "the input gradient of a dilation";
  double span = 1;
  const Conv dense = as_undilated(conv);
  for (const Axis& axis : dense.axes) span *= axis.taps;
  if (span > kMostTaps) return "a window that spans more than 4096 cells";
  return nullptr;
}

std::vector<MatrixSchedule> schedules(const Conv& conv, const Settings& settings, TermOrder order) {
  const ProductForm vectors_of_streamed{true, false}, vectors_of_held{false, false};
  const ProductForm inner_products{conv.pass == Pass::weight_grad || !is_planar(conv.output), true};
  std::vector<MatrixSchedule> list;
  for (const ProductForm form : {vectors_of_streamed, vectors_of_held, inner_products}) {
    if (conv.transposes && !form.vectors_of_streamed()) continue;
    // A frozen weight is always packed, which flushes its subnormals.
    const bool reads_weight = conv.pass == Pass::forward;
    if (!reads_weight || !settings.frozen) list.push_back({order, form, false, 1});
    if (reads_weight && (settings.frozen || form.vectors_of_streamed())) {
      list.push_back({order, form, true, 1});
    }
  }
  if (conv.pass == Pass::weight_grad && conv.holds_reals() && order.step == 1) {
    list.push_back({order, vectors_of_streamed, false, 1, true});
  }
  return list;
}

std::string variant_name(const Conv& conv, const MatrixSchedule& schedule) {
  const bool forward = conv.pass == Pass::forward;
  std::string name = conv.transposes                ? "folded"
                     : schedule.form.inner_products ? "inner products"
                     : schedule.form.held_rows ? (forward ? "along outputs" : "along inputs")
                                               : (forward ? "along positions" : "along outputs");
  return name + (schedule.packs_ahead ? ", packed ahead" : schedule.in_place ? ", in place" : "");
}

// Threads that share out channels each read all the activations, and threads that share out
// positions each read all the weights. None if no division fits the memory limit.
std::optional<Plan> best_division(const Conv& conv, const Settings& settings,
                                  MatrixSchedule schedule) {
  const auto plan_pass = conv.transposes              ? plan_matrix_fold
                         : conv.pass == Pass::forward ? plan_matrix_forward
                                                      : plan_matrix_weight_grad;
  const int workers = workers_for(conv, settings);
  const double weight_bytes =
      4.0 * conv.groups * conv.in_channels * conv.out_channels * conv.taps();
  std::optional<Plan> best;
  for (Index sharing = workers;; sharing = ceil_div(sharing, 2)) {
    schedule.splits = ceil_div(workers, sharing);
    Plan plan = plan_pass(conv, settings, schedule);
    const bool fits = std::isfinite(plan.cost) &&
                      plan.workspace <= std::max(workers, 8) * kMostWorkerBytes + 3 * weight_bytes;
    if (fits && (!best || plan.cost < best->cost)) best = std::move(plan);
    if (sharing == 1) return best;
  }
}

// A fold in two rounds: each position's products, as a pointwise layer's outputs, and then their
// sums. No position is multiplied twice, and threads share even a single one's products.
std::optional<Plan> plan_fold_after(const Conv& conv, const Settings& settings, TermOrder order) {
  const double bytes = 1.0 * conv.batch * conv.input_cells() * conv.groups * conv.out_channels *
                       conv.taps() * element_size(conv.dtype);
  if (!conv.holds_reals() || bytes > kMostProductBytes) return {};
  Plan products = plan_matrix(multiplying_positions(conv, order), settings).front();
  const std::optional<Plan> sums =
      best_division(conv, without_freezing(settings),
                    {.order = order, .form = {true, false}, .multiplied = true});
  if (!products.refusal.empty() || !sums) return {};
  // A fold reads a vector past the last product.
  const std::size_t room = round_up(bytes + 64, kWorkspaceAlignment);
  Plan plan = products;
  plan.variant = "folded after";
  plan.cost = 1.05 * (plan.cost + sums->cost) + 2 * kForkCycles / kCyclesPerSecond;
  plan.workspace = room + std::max(products.workspace, sums->workspace);
  if (plan.packing.bytes > 0) plan.packing.layout += " for all taps";
  plan.run = [room, multiply = std::move(products.run), add = sums->run](const Buffers& buffers,
                                                                         const Launch& launch) {
    Launch after = launch;
    after.workspace = static_cast<char*>(launch.workspace) + room;
    Buffers first{buffers[kInput], buffers[kWeight], launch.workspace}, second = buffers;
    for (const ConvBuffer kept :
         {kInputScale, kInputShift, kInputCentre, kInputSlopes, kInputGains, kPackedWeight}) {
      first.set(kept, buffers[kept]);
    }
    multiply(first, after);
    second.set(kInput, launch.workspace);
    add(second, after);
  };
  return plan;
}

}  // namespace

std::vector<Plan> plan_matrix(const Conv& conv, const Settings& settings) {
  if (const char* reason = refusal(conv)) return {declined("matrix", reason)};
  const std::optional<TermOrder> order =
      conv.transposes ? TermOrder::of(conv, conv.out_channels, conv.weight.batch)
                      : TermOrder::of(conv, conv.in_channels, conv.weight.channel);
  if (!order) return {declined("matrix", "the weight's taps and channels are not evenly spaced")};
  std::vector<Plan> plans;
  for (const MatrixSchedule& schedule : schedules(conv, settings, *order)) {
    std::optional<Plan> best = best_division(conv, settings, schedule);
    // Blocks of a fold each multiply the positions around them, so with few positions and long
    // windows, more threads only repeat the work.
    Settings fewer = settings;
    for (fewer.threads = workers_for(conv, settings) / 2; conv.transposes && fewer.threads > 0;
         fewer.threads /= 2) {
      std::optional<Plan> plan = best_division(conv, fewer, schedule);
      if (plan && (!best || plan->cost < best->cost)) best = std::move(plan);
    }
    if (!best) continue;
    best->variant = variant_name(conv, schedule);
    plans.push_back(*std::move(best));
  }
  if (conv.transposes) {
    if (auto plan = plan_fold_after(conv, settings, *order)) plans.push_back(*std::move(plan));
  }
  if (plans.empty()) return {declined("matrix", "no block fits the memory limit")};
  std::ranges::stable_sort(plans, {}, &Plan::cost);
  return plans;
}

}  // namespace dilconv::cpu
