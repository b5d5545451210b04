#include "torch/eager_window.h"

#include <charconv>

#include "core/validation/checks.h"
#include "torch/executor.h"

namespace dilconv::ops {
namespace {

// Removes what comes before the next `separator`, and that too.
std::string_view take_until(char separator, std::string_view& text) {
  const std::string_view word = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(word.size() + 1, text.size()));
  return word;
}

std::optional<Index> parse_integer(std::string_view word) {
  Index number = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  return error == std::errc{} && end == word.data() + word.size() ? std::optional(number)
                                                                  : std::nullopt;
}

std::optional<Value> parse(const Parameter& parameter, std::string_view word) {
  using enum Parameter::Type;
  if (parameter.optional && word == "None") return Value();
  if (parameter.type == boolean && (word == "True" || word == "False")) return word == "True";
  if (parameter.type == integer) return parse_integer(word);
  if (parameter.type != integers) return {};
  std::vector<Index> list;
  list.reserve(2 * kAxes);
  while (!word.empty()) {
    const std::optional<Index> number = parse_integer(take_until(',', word));
    if (!number) return {};
    list.push_back(*number);
  }
  return list;
}

}  // namespace

std::vector<Tensor> window_call(Values arguments) {
  static const Op* const kOps[] = {&find_op("max_pool"), &find_op("max_pool_with_indices"),
                                   &find_op("avg_pool"), &find_op("avg_pool_backward"),
                                   &find_op("window_scatter")};
  const std::string call = std::get<std::string>(std::move(arguments.back()));
  const auto require = [&](bool holds) {
    if (!holds) refuse("call is not well formed: ", quoted(call));
  };
  std::string_view words = call;
  const std::string_view name = take_until(' ', words);
  const auto op =
      std::ranges::find_if(kOps, [&](auto each) { return each->signature.name == name; });
  require(op != std::end(kOps));

  const std::vector<Parameter>& parameters = (*op)->signature.parameters;
  arguments.resize(parameters[1].type == Parameter::Type::tensor ? 2 : 1);
  arguments.reserve(parameters.size());
  while (arguments.size() < parameters.size()) {
    std::optional<Value> value = parse(parameters[arguments.size()], take_until(' ', words));
    require(value.has_value());
    arguments.push_back(*std::move(value));
  }
  require(words.empty());
  std::vector<Tensor> results = execute(**op, arguments);
  if (results.size() == 1) results.push_back(Tensor::undefined());
  return results;
}

}  // namespace dilconv::ops
