// Saved programs name these schemas, so each may only gain trailing arguments with defaults.
#include "torch/op.h"

#include "core/validation/checks.h"
#include "core/validation/conv_calls.h"
#include "core/validation/norm_calls.h"
#include "core/validation/window_calls.h"

namespace dilconv::ops {
namespace {

std::vector<Op> make_ops() {
  // Padding is lo and hi of each axis in turn. A dim_order lists a result's axes in memory, from
  // outermost to innermost.
  const std::string geometry =
      "int[] stride, int[] padding, int[] dilation, int groups, str padding_rule";
  const std::string prologue =
      "Tensor? input_centre=None, Tensor? input_slopes=None, Tensor? input_gains=None";
  // AOTInductor passes an empty list as None, so one that may be empty is optional.
  const std::string chain =
      "(Tensor input, Tensor weight, Tensor? bias, Tensor? side_input, Tensor? conv_scale, "
      "Tensor? input_scale, Tensor? input_shift, int[] stride, SymInt[] padding, int[] dilation, "
      "int groups, str padding_rule, bool transposed, int[] output_padding, str input_activation, "
      "float input_slope, str activation, float negative_slope, bool side_after_activation, "
      "int[] dim_order, int frozen, " +
      prologue + ", int[]? causal=None, int packing_bytes=0, Tensor? slope=None";
  // A window describes a tensor's last axes; any before them are a batch. An index counts through
  // the described axes in row-major order, and is -1 where no element won.
  const std::string window =
      "SymInt[] window_dimensions, SymInt[] window_strides, int[] base_dilations, "
      "int[] window_dilations, SymInt[] padding";
  const std::string reduce =
      "(Tensor operand, Tensor init, str reducer, " + window + ", bool same)";
  const std::string pool =
      "SymInt[] kernel_size, SymInt[] stride, SymInt[] padding, int[] dilation, bool ceil_mode";
  const std::string average = pool + ", bool count_include_pad, int? divisor_override";
  return {
      {"conv(Tensor input, Tensor weight, Tensor? bias, " + geometry + ") -> Tensor",
       describe_conv},
      {"conv_transpose(Tensor input, Tensor weight, Tensor? bias, " + geometry +
           ", int[] output_padding) -> Tensor",
       describe_conv},
      {"conv_input_grad(Tensor grad_output, Tensor weight, " + geometry +
           ", SymInt[] input_size, int[] dim_order) -> Tensor",
       describe_conv_input_grad},
      {"conv_weight_grad(Tensor input, Tensor grad_output, " + geometry +
           ", SymInt[] weight_size, int[] dim_order) -> Tensor",
       describe_conv_weight_grad},
      // A scale's tensor replaces its number. The second result is the activation's argument, or
      // empty.
      {"conv_bias_activation(Tensor input, Tensor weight, Tensor? bias, Tensor? side_input, "
       "Tensor? conv_scale_tensor, Tensor? side_scale_tensor, " +
           geometry +
           ", str activation, float negative_slope, float conv_scale, float side_scale, "
           "bool vect_c, bool keep_preactivation) -> (Tensor, Tensor)",
       describe_conv_bias_activation},
      // The gradient of the activation's argument, and its sum per channel. The first is empty
      // without an activation, since it would be `grad` itself; the second without `bias_grad`.
      {"epilogue_grad(Tensor grad, Tensor? saved, str activation, float negative_slope, "
       "bool bias_grad) -> (Tensor, Tensor)",
       describe_epilogue_grad},
      // A convolution with what a graph rewrite folds into it. Unless `frozen` is 0 the weight
      // seldom changes, and is kept packed, in `packing_bytes` if that is more than its own share.
      {"conv_chain" + chain + ") -> Tensor", describe_conv_chain},
      {"conv_chain.out" + chain + ", *, Tensor(a!) out) -> Tensor(a!)", describe_conv_chain},
      // The weight gradient of such a convolution.
      {"chain_weight_grad(Tensor input, Tensor grad_output, " + geometry +
           ", SymInt[] weight_size, int[] dim_order, int[]? causal, str input_activation, "
           "float input_slope, Tensor? input_scale=None, Tensor? input_shift=None, " +
           prologue + ") -> Tensor",
       describe_conv_weight_grad},
      // The means and then the variances that a norm takes, as [2, samples or 1, groups].
      {"moments(Tensor input, int groups, bool per_sample) -> Tensor", describe_moments},
      {"reduce_window" + reduce + " -> Tensor", describe_reduce_window},
      {"reduce_window_with_indices" + reduce + " -> (Tensor, Tensor)",
       describe_reduce_window_with_indices},
      {"max_pool(Tensor input, " + pool + ") -> Tensor", describe_max_pool},
      {"max_pool_with_indices(Tensor input, " + pool + ") -> (Tensor, Tensor)",
       describe_max_pool_with_indices},
      {"avg_pool(Tensor input, " + average + ") -> Tensor", describe_avg_pool},
      {"avg_pool_backward(Tensor grad, SymInt[] input_size, bool channels_last, " + average +
           ") -> Tensor",
       describe_avg_pool_backward},
      // Adds each value to the input cell that its index names: the gradient of max and min.
      {"window_scatter(Tensor values, Tensor indices, SymInt[] input_size, " + window +
           ") -> Tensor",
       describe_window_scatter},
      {"scan(Tensor input, int dim, str reducer, bool exclusive, bool reverse) -> Tensor",
       describe_scan},
      // result[i] = factors[i] * result[i - 1] + terms[i], from zero.
      {"linear_recurrence(Tensor factors, Tensor terms, int dim, bool reverse) -> Tensor",
       describe_linear_recurrence},
      // These run other ops, and no program holds them. See bound.h.
      {"bound(Tensor first, Tensor? second, Tensor? third, int handle) -> Tensor", nullptr},
      {"bound_tuple(Tensor first, Tensor? second, Tensor? third, Tensor? fourth, int handle) "
       "-> (Tensor, Tensor, Tensor, Tensor)",
       nullptr},
  };
}

}  // namespace

Description Op::validate(const Arguments& arguments) const {
  for (const Parameter& parameter : signature.parameters) {
    if (parameter.type != Parameter::Type::tensor) continue;
    const auto* tensor = arguments.optional<TensorInfo>(parameter.name);
    if (tensor) require_strided(parameter.name, *tensor);
    if (!tensor && !parameter.optional) refuse(parameter.name, " must be a tensor, got None");
  }
  return describe(arguments);
}

const std::vector<Op>& all_ops() {
  static const auto* const ops = new std::vector<Op>(make_ops());
  return *ops;
}

const Op& find_op(const std::string& name, const std::string& overload) {
  for (const Op& op : all_ops()) {
    if (op.signature.name == name && op.signature.overload == overload) return op;
  }
  throw std::out_of_range("dilconv has no op " + name);
}

}  // namespace dilconv::ops
