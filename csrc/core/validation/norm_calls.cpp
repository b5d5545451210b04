#include "core/validation/norm_calls.h"

#include "core/validation/checks.h"
#include "core/validation/conv_pass.h"

namespace dilconv {

Description describe_moments(const Arguments& arguments) {
  const auto& input = arguments.get<TensorInfo>("input");
  const Size groups = arguments.get<Size>("groups");
  const bool per_sample = arguments.get<bool>("per_sample");
  if (input.ndim() < 3 || input.ndim() > 2 + kAxes || has_zero(input.shape)) {
    refuse("input must have 3 to 5 axes and some elements, got shape ", input.shape);
  }
  if (!contains({"float32", "bfloat16", "float16"}, input.dtype)) {
    refuse("input must be float32 or a half type, got ", input.dtype);
  }
  if (groups < 1 || input.shape[1] / groups * groups != input.shape[1]) {
    refuse("groups=", groups, " must divide the channels of shape ", input.shape);
  }
  require_below_limit("input's element count", {product(input.shape)});
  const Result result{"float32", {2, per_sample ? input.shape[0] : 1, groups}, {0, 1, 2}};
  const auto work = [=] {
    const std::size_t rank = input.ndim() - 2;
    MomentsProblem problem{*native_dtype(input.dtype),
                           input.shape[0].value(),
                           input.shape[1].value(),
                           {1, 1, 1},
                           to_strides(input.strides, rank),
                           groups.value(),
                           per_sample};
    std::ranges::copy(values(drop(input.shape, 2)), problem.size + kAxes - rank);
    return Work{.op = "moments",
                .summary = sentence(input.dtype, " ", crossed(input.shape), " g", groups),
                .problem = problem,
                .inputs = {{"input", 0, input}},
                .outputs = {{0, 1, dense_strides(result.shape, result.order)}}};
  };
  return {{result}, work};
}

}  // namespace dilconv
