#include "torch/job.h"

#include <cmath>

#include "core/validation/checks.h"
#include "core/validation/conv_pass.h"
#include "cpu/conv/backend.h"
#include "cpu/runtime/arena.h"
#include "torch/frozen_weights.h"

namespace dilconv::ops {
namespace {

constexpr std::size_t kHugeResultBytes = 4 << 20;

struct ToArgument {
  Argument operator()(const Tensor& tensor) const { return tensor.info(); }
  Argument operator()(Index value) const { return Size(value); }
  Argument operator()(const std::vector<Index>& list) const {
    return Sizes(list.begin(), list.end());
  }
  template <class Plain>
  Argument operator()(const Plain& value) const {
    return value;
  }
};

// The weight is the second argument of every op that can freeze one.
const Tensor& weight_of(const Values& values) { return std::get<Tensor>(values[1]); }

// None unless the weight is frozen.
std::optional<std::size_t> packing_budget(const Op& op, const Values& values) {
  if (op.frozen < 0 || std::get<Index>(values[op.frozen]) == 0) return {};
  const Tensor& weight = weight_of(values);
  std::size_t bytes = aoti_torch_dtype_element_size(weight.dtype());
  for (const Index size : weight.shape()) bytes *= size;
  const std::size_t own = engine::own_packing_bytes(bytes);
  const Index asked = std::get<Index>(values[op.signature.position("packing_bytes")]);
  return std::clamp<Index>(asked, own, own + engine::kSharedPackingBytes);
}

Tensor allocate(const Allocation& allocation, const Options& options) {
  Tensor result = options.dry_run
                      ? Tensor({allocation.shape, std::vector<Index>(allocation.shape.size()),
                                allocation.dtype, allocation.device})
                      : Tensor(allocation);
  if (allocation.device.is_cpu() && result.extent_bytes() >= kHugeResultBytes) {
    cpu::prefer_huge_pages(result.mutable_data(), result.extent_bytes());
  }
  if (options.poison) result.fill(contains(kFloatNames, result.info().dtype) ? NAN : 85);
  return result;
}

Tensor divisors_of(const Work& work, Device device) {
  const DimOrder order = memory_order(work.divisor_shape.size(), false);
  Allocation form{values(work.divisor_shape), values(dense_strides(work.divisor_shape, order)),
                  aoti_torch_dtype_int64(), Device::cpu()};
  const Tensor divisors(form);
  std::ranges::copy(work.divisors, static_cast<Index*>(divisors.mutable_data()));
  form.device = device;
  return divisors.copied(form);
}

// For a copy that only moves the channels of floats to the other end.
std::optional<Plan> plan_transposition(const TensorInfo& from, const TensorInfo& to,
                                       const Conditions& conditions) {
  if (from.ndim() < 3 || from.ndim() > 5 || from.shape != to.shape || from.dtype != to.dtype ||
      !contains(kFloatNames, from.dtype) || is_channels_last(from) == is_channels_last(to)) {
    return {};
  }
  const std::size_t rank = from.ndim() - 2;
  EpilogueGradProblem problem;
  problem.dtype = *native_dtype(from.dtype);
  problem.batch = from.shape[0].value();
  problem.channels = from.shape[1].value();
  std::ranges::copy(values(drop(from.shape, 2)), problem.size + kAxes - rank);
  problem.grad = problem.saved = to_strides(from.strides, rank);
  problem.result = to_strides(to.strides, rank);
  const Options& options = *conditions.options;
  return cpu::plan_copy(
      problem, {.threads = conditions.threads, .isa = options.isa, .caches = options.caches});
}

void divide_toward_zero(const Tensor& sums, const Tensor& divisors) {
  static const Signature signature(
      "div_.Tensor_mode(Tensor(a!) self, Tensor other, *, str? rounding_mode) -> Tensor(a!)");
  signature.call("aten", {sums, divisors, std::string("trunc")});
}

}  // namespace

Arguments arguments_of(const Op& op, const Values& values) {
  Arguments arguments;
  for (std::size_t i = 0; i < values.size(); ++i) {
    arguments[op.signature.parameters[i].name] = std::visit(ToArgument{}, values[i]);
  }
  return arguments;
}

Job::Job(const Op& op, const Values& values, const Conditions& conditions)
    : op_(op), device_(conditions.device) {
  const Options& options = *conditions.options;
  const Arguments arguments = arguments_of(op, values);
  const Description description = op.validate(arguments);
  // A result too large for memory fails here, before any time goes into planning it.
  for (const Result& result : description.results) {
    results_.push_back({dilconv::values(result.shape),
                        dilconv::values(dense_strides(result.shape, result.order)),
                        dtype_code(result.dtype), device_});
    if (!options.dry_run && op.out < 0) Tensor{results_.back()};
  }
  const Work work = description.work();
  lay_out(work, values, conditions);
  empty_ = work.empty;
  if (empty_) {
    choice_ = {work.op, work.summary, "none"};
    return;
  }

  if (options.libraries && (device_.is_cpu() || host().load_library(device_))) {
    backend_ = backend_for(device_);
  }
  if (device_.is_cpu()) packing_budget_ = packing_budget(op, values);
  choice_ = choose(work, conditions, backend_, packing_budget_,
                   [&](const Plan* plan) { return compute(plan, values, options); });
  for (const Input& input : inputs_) {
    if (input.copy) choice_.copied.push_back(op.signature.parameters[input.position].name);
  }
}

void Job::lay_out(const Work& work, const Values& given, const Conditions& conditions) {
  for (const Work::Input& input : work.inputs) {
    const int position = op_.signature.position(input.argument);
    Allocation form{values(input.form.shape), values(input.form.strides),
                    dtype_code(input.form.dtype), device_};
    inputs_.push_back({position, input.buffer, {}});
    const Tensor& tensor = std::get<Tensor>(given[position]);
    if (tensor.matches(form)) continue;
    inputs_.back().copy = std::move(form);
    if (device_.is_cpu() && !work.empty) {
      inputs_.back().copier = plan_transposition(tensor.info(), input.form, conditions);
    }
  }
  if (op_.out >= 0) results_[0].strides = values(work.outputs[0].strides);
  for (const Work::Output& output : work.outputs) {
    Allocation form = results_[output.result];
    const bool staged = form.strides != values(output.strides);
    form.strides = values(output.strides);
    outputs_.push_back({output.result, output.buffer, staged ? std::optional(form) : std::nullopt,
                        op_.signature.position(output.empty_argument), output.empty_value});
  }
  if (!work.divisors.empty()) divisors_ = divisors_of(work, device_);
}

Tensor Job::copy_of(const Tensor& tensor, const Input& input) const {
  if (!input.copier) return tensor.copied(*input.copy);
  Tensor copy(*input.copy);
  backend_->run(input.copier->run, input.copier->workspace,
                {const_cast<void*>(tensor.data()), nullptr, copy.mutable_data()}, device_);
  return copy;
}

std::vector<Tensor> Job::allocate_results(const Options& options, const Tensor* out) const {
  if (out) return {*out};
  std::vector<Tensor> results;
  for (const Allocation& result : results_) results.push_back(allocate(result, options));
  return results;
}

std::vector<Tensor> Job::compute(const Plan* plan, const Values& values, const Options& options,
                                 const Tensor* out) const {
  if (!plan) return compute_with_vendor(values);
  std::vector<Tensor> results = allocate_results(options, out), copies, staged;
  Buffers buffers;
  for (const Input& input : inputs_) {
    const Tensor* tensor = &std::get<Tensor>(values[input.position]);
    if (input.copy) tensor = &copies.emplace_back(copy_of(*tensor, input));
    buffers.set(input.buffer, const_cast<void*>(tensor->data()));
  }
  for (const Output& output : outputs_) {
    const Tensor& tensor = output.staged ? staged.emplace_back(allocate(*output.staged, options))
                                         : results[output.result];
    buffers.set(output.buffer, tensor.mutable_data());
  }
  std::shared_ptr<void> packed;
  if (plan->packing.bytes != 0) {
    packed =
        packed_weights_of(weight_of(values))->get(plan->packing, *packing_budget_, [&](void* to) {
          buffers.set(kPackedWeight, to);
          backend_->run(plan->packing.pack, plan->workspace, buffers, device_);
        });
    buffers.set(kPackedWeight, packed.get());
  }

  backend_->run(plan->run, plan->workspace, buffers, device_);

  auto next = staged.begin();
  for (const Output& output : outputs_) {
    if (output.staged) results[output.result].copy_from(*next++);
  }
  if (divisors_) divide_toward_zero(results[0], *divisors_);
  return results;
}

std::vector<Tensor> Job::compute_empty(const Values& values, const Options& options) const {
  std::vector<Tensor> results = allocate_results(options);
  for (const Output& output : outputs_) {
    if (output.empty_position < 0) {
      results[output.result].fill(output.empty_value);
    } else {
      results[output.result].copy_from(std::get<Tensor>(values[output.empty_position]));
    }
  }
  return results;
}

// PyTorch's results come in any layout, and perhaps in a wider dtype.
std::vector<Tensor> Job::compute_with_vendor(const Values& values) const {
  const Signature& signature = op_.out < 0 ? op_.signature : find_op(op_.signature.name).signature;
  std::vector<Tensor> results = signature.call("dilconv_host", values);
  host().raise_op_failure();
  for (std::size_t i = 0; i < results.size(); ++i) {
    Tensor& result = results[i];
    const Allocation& promised = results_[i];
    if (!result.is_defined()) {
      result = Tensor(promised);
    } else if (!result.matches(promised) || !result.starts_its_storage() ||
               !std::ranges::equal(result.strides(), promised.strides)) {
      result = result.copied(promised);
    }
  }
  return results;
}

std::vector<Tensor> Job::run(const Values& values, const Options& options) const {
  if (options.dry_run) return allocate_results(options);
  const Plan* plan = choice_.plan ? &*choice_.plan : nullptr;
  if (op_.out < 0) return empty_ ? compute_empty(values, options) : compute(plan, values, options);

  const Tensor& out = std::get<Tensor>(values[op_.out]);
  const bool in_place = plan && std::ranges::none_of(inputs_, [&](const Input& input) {
                          return out.may_overlap(std::get<Tensor>(values[input.position]));
                        });
  // Inductor allocates it afresh for each call.
  if (device_.is_cpu() && out.extent_bytes() >= kHugeResultBytes) {
    cpu::prefer_huge_pages(out.mutable_data(), out.extent_bytes());
  }
  if (in_place) return compute(plan, values, options, &out);
  out.copy_from((empty_ ? compute_empty(values, options) : compute(plan, values, options))[0]);
  return {out};
}

}  // namespace dilconv::ops
