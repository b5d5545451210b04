#include "core/validation/conv_geometry.h"

#include <algorithm>
#include <utility>

#include "core/validation/checks.h"

namespace dilconv {
namespace {

std::string pairs_text(const Sizes& flat) {
  Names pairs;
  for (std::size_t i = 0; i < flat.size(); i += 2) {
    pairs.push_back(text(Sizes{flat[i], flat[i + 1]}));
  }
  return sentence("(", joined(pairs, ", "), pairs.size() == 1 ? ",)" : ")");
}

bool all_zero(const Sizes& sizes) {
  return std::ranges::all_of(sizes, [](const Size& size) { return size == 0; });
}

}  // namespace

ConvGeometry::ConvGeometry(const Arguments& arguments)
    : strides(arguments.get<Sizes>("stride")),
      padding(arguments.get<Sizes>("padding")),
      dilations(arguments.get<Sizes>("dilation")),
      groups(arguments.get<Size>("groups")),
      rule(arguments.get<std::string>("padding_rule")) {
  const auto axes = static_cast<Index>(rank());
  if (dilations.size() != rank() || padding.size() != 2 * rank()) {
    refuse("stride ", list_text(strides), " has ", axes, " entries, so dilation needs ", axes,
           " and padding ", 2 * axes, ", got dilation ", list_text(dilations), " and padding ",
           list_text(padding));
  }
  if (!contains({"explicit", "same", "causal", "applied"}, rule)) {
    refuse("padding_rule must be 'explicit', 'same', 'causal' or 'applied', got ", quoted(rule));
  }
  if (rule == "applied") {
    require_at_least("padding", padding, 0);
    applied = std::exchange(padding, Sizes(padding.size(), 0));
    rule = "explicit";
  }
  if (const Sizes* given = arguments.optional<Sizes>("causal")) causal = *given;
  if (!causal.empty() && causal.size() != rank()) {
    refuse("causal needs no value, or one for each of ", axes, " spatial axes, got ", causal);
  }
  if (rule != "explicit" && !all_zero(padding)) {
    refuse("padding must be zeros with rule ", quoted(rule), ", got ", list_text(padding));
  }
  if (axes < 1 || axes > kAxes)
    refuse("a convolution has 1, 2 or 3 spatial axes, got ndims=", axes);

  const Sizes* extra = arguments.optional<Sizes>("output_padding");
  const bool* flag = arguments.optional<bool>("transposed");
  transposed = flag ? *flag : extra != nullptr;
  output_padding = extra ? *extra : Sizes{};
  if (output_padding.size() <= 1) {
    output_padding = Sizes(rank(), output_padding.empty() ? 0 : output_padding[0]);
  }
  if (output_padding.size() != rank()) {
    refuse("output_padding needs one value, or one for each of ", axes, " spatial axes, got ",
           output_padding);
  }
  require_at_least("stride", strides, 1);
  require_at_least("dilation", dilations, 1);
  require_at_least("padding", padding, 0);
  require_below_limit("padding", padding);
  require_at_least("output_padding", output_padding, 0);
  if (groups < 1) refuse("groups must be at least 1, got ", groups);
  if (transposed && rule != "explicit") {
    refuse("a transposed convolution pads by integers, got padding=", quoted(rule));
  }
  if (!transposed && !all_zero(output_padding)) {
    refuse("output_padding ", output_padding, " needs a transposed convolution");
  }
  for (std::size_t a = 0; a < rank(); ++a) {
    if (output_padding[a] < std::max(strides[a], dilations[a])) continue;
    refuse("output_padding ", output_padding, " must be smaller than either stride ", strides,
           " or dilation ", dilations);
  }
}

Sizes ConvGeometry::pads(const Sizes& input, const Sizes& kernel) const {
  if (rule == "explicit") return padding;
  Sizes flat;
  for (std::size_t a = 0; a < rank(); ++a) {
    const Size reach = (kernel[a] - 1) * dilations[a];
    const Size last_start = (input[a] - 1) / strides[a] * strides[a];
    const Size total = std::max<Size>(last_start + reach + 1 - input[a], 0);
    const bool causal = rule == "causal" && a == 0;
    flat.push_back(causal ? reach : total / 2);
    flat.push_back(causal ? 0 : total - total / 2);
  }
  return flat;
}

bool ConvGeometry::is_causal(std::size_t axis, const Sizes& pads, const Size& taps) const {
  if (!causal.empty()) return causal[axis] != 0;
  const Sizes& all = applied.empty() ? pads : applied;
  if (!(all[2 * axis] < (taps - 1) * dilations[axis])) return true;
  // A model that pads an axis by itself leaves it unpadded here, but seldom all of several axes.
  return all[2 * axis] == 0 && all[2 * axis + 1] == 0 && (rank() == 1 || !all_zero(all));
}

Sizes ConvGeometry::output_size(const Sizes& input, const Sizes& kernel) const {
  require_at_least("input size", input, 0);
  require_at_least("kernel size", kernel, 1);
  Sizes spans, padded, output;
  for (std::size_t a = 0; a < rank(); ++a) spans.push_back((kernel[a] - 1) * dilations[a] + 1);
  require_below_limit(sentence("the span of kernel ", kernel, " at dilation ", dilations), spans);
  const bool known = std::ranges::none_of(concatenated(input, kernel), &Size::symbol);
  const Sizes added = known ? pads(input, kernel) : padding;

  for (std::size_t a = 0; a < rank(); ++a) {
    const Size both = added[2 * a] + added[2 * a + 1];
    if (transposed) {
      padded.push_back((input[a] - 1) * strides[a] + spans[a] + output_padding[a]);
      output.push_back(padded[a] - both);
    } else {
      padded.push_back(input[a] + both);
      output.push_back(rule == "explicit" ? (padded[a] - spans[a]) / strides[a] + 1
                                          : (input[a] + strides[a] - 1) / strides[a]);
    }
  }
  require_below_limit(transposed ? "the output size" : "the padded input size", padded);
  for (std::size_t a = 0; a < rank() && rule == "explicit"; ++a) {
    if (transposed && output[a] < 1) {
      refuse("padding ", pairs_text(padding), " leaves output size ", output, " for input size ",
             input, ": it must be at least 1");
    }
    if (!transposed && spans[a] > padded[a]) {
      refuse("kernel ", kernel, " at dilation ", dilations, " spans ", spans,
             ", which must not exceed the padded input size ", padded);
    }
  }
  return output;
}

Sizes ConvGeometry::output_shape(const Sizes& input, const Sizes& weight) const {
  for (const auto& [name, shape] : {std::pair{"weight", weight}, std::pair{"input", input}}) {
    if (shape.size() != rank() + 2) {
      const auto axes = static_cast<Index>(rank());
      refuse(name, " must have ", axes + 2, " axes for a ", axes, "D convolution, got shape ",
             shape);
    }
    require_at_least(sentence(name, " size"), shape, 0);
    require_below_limit(sentence(name, " size"), shape);
    require_below_limit(sentence("the ", name, "'s element count"), {product(shape)});
  }
  if (weight[0] == 0 || weight[0] / groups * groups != weight[0]) {
    refuse("the first axis of weight ", weight, " must be a positive multiple of groups=", groups);
  }
  const Size grouped = weight[1] * groups;
  const Size taken = transposed ? weight[0] : grouped, made = transposed ? grouped : weight[0];
  if (input[1] != taken) {
    refuse("input ", input, " must have ", taken, " channels for weight ", weight,
           " and groups=", groups);
  }
  if (has_zero(drop(input, 2)) && input[0] != 0 && input[1] != 0) {
    refuse("input ", input, " may be empty only in its batch or channels");
  }
  // Like torch, an input without channels gives an output without channels.
  return concatenated({input[0], taken != 0 ? made : 0},
                      output_size(drop(input, 2), drop(weight, 2)));
}

}  // namespace dilconv
