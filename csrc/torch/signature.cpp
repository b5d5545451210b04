// Torch's own C++ conversions would need one instantiation per schema, and leak strings, so this
// file follows the stack's documented format: scalars by their bits, an optional as null or the
// address of a value made by `new`, and everything else as a handle that the receiver frees.
#include "torch/signature.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <sstream>

namespace dilconv::ops {
namespace {

using Type = Parameter::Type;

Parameter parse_parameter(const std::string& type, const std::string& name) {
  const Type kind = type.starts_with("Tensor")             ? Type::tensor
                    : type.find("[]") != std::string::npos ? Type::integers
                    : type.starts_with("float")            ? Type::real
                    : type.starts_with("bool")             ? Type::boolean
                    : type.starts_with("str")              ? Type::text
                                                           : Type::integer;
  return {name.substr(0, name.find('=')), kind, type.ends_with('?')};
}

std::vector<Index> take_list(StableListHandle list) {
  std::size_t size = 0;
  torch_list_size(list, &size);
  std::vector<Index> items(size);
  for (std::size_t i = 0; i < size; ++i) {
    StableIValue item = 0;
    torch_list_get_item(list, i, &item);
    items[i] = static_cast<Index>(item);
  }
  torch_delete_list(list);
  return items;
}

std::string take_string(StringHandle handle) {
  std::size_t length = 0;
  const char* letters = nullptr;
  torch_string_length(handle, &length);
  torch_string_c_str(handle, &letters);
  std::string text(letters, length);
  torch_delete_string(handle);
  return text;
}

Value take(const Parameter& parameter, StableIValue boxed) {
  if (parameter.optional) {
    if (!boxed) return {};
    boxed = *std::unique_ptr<StableIValue>(reinterpret_cast<StableIValue*>(boxed));
  }
  switch (parameter.type) {
    case Type::tensor: {
      Tensor tensor(reinterpret_cast<AtenTensorHandle>(boxed));
      return tensor.is_defined() ? Value(std::move(tensor)) : Value();
    }
    case Type::integers:
      return take_list(reinterpret_cast<StableListHandle>(boxed));
    case Type::text:
      return take_string(reinterpret_cast<StringHandle>(boxed));
    case Type::real:
      return std::bit_cast<double>(boxed);
    case Type::boolean:
      return (boxed & 0xff) != 0;
    default:
      return static_cast<Index>(boxed);
  }
}

struct Boxer {
  StableIValue operator()(std::monostate) const { return 0; }
  StableIValue operator()(Tensor tensor) const {
    return reinterpret_cast<StableIValue>(tensor.release());
  }
  StableIValue operator()(Index value) const { return static_cast<StableIValue>(value); }
  StableIValue operator()(double value) const { return std::bit_cast<StableIValue>(value); }
  StableIValue operator()(bool value) const { return value; }
  StableIValue operator()(const std::vector<Index>& items) const {
    StableListHandle list = nullptr;
    torch_new_list_reserve_size(items.size(), &list);
    for (const Index item : items) torch_list_push_back(list, (*this)(item));
    return reinterpret_cast<StableIValue>(list);
  }
  StableIValue operator()(const std::string& text) const {
    StringHandle handle = nullptr;
    torch_new_string_handle(text.data(), text.size(), &handle);
    return reinterpret_cast<StableIValue>(handle);
  }
};

}  // namespace

Signature::Signature(const std::string& schema) {
  const std::size_t open = schema.find('('), close = schema.find(") -> ");
  std::istringstream title(schema.substr(0, open));
  std::getline(title, name, '.');
  std::getline(title, overload);
  std::istringstream list(schema.substr(open + 1, close - open - 1));
  for (std::string entry, type, word; std::getline(list, entry, ',');) {
    if (std::istringstream(entry) >> type >> word)
      parameters.push_back(parse_parameter(type, word));
  }
  for (std::size_t at = close; (at = schema.find("Tensor", at + 1)) != std::string::npos;) {
    ++results;
  }
}

int Signature::position(const std::string& parameter) const {
  const auto found = std::ranges::find(parameters, parameter, &Parameter::name);
  return found == parameters.end() ? -1 : static_cast<int>(found - parameters.begin());
}

Values Signature::unbox(const StableIValue* stack) const {
  Values values;
  values.reserve(parameters.size());
  for (const Parameter& parameter : parameters) values.push_back(take(parameter, *stack++));
  return values;
}

std::vector<Tensor> Signature::call(const std::string& space, const Values& values) const {
  std::vector<StableIValue> stack(std::max(parameters.size(), results));
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    stack[i] = std::visit(Boxer{}, values[i]);
    if (parameters[i].optional && values[i].index() != 0) {
      stack[i] = reinterpret_cast<StableIValue>(new StableIValue(stack[i]));
    }
  }
  const std::string qualified = space + "::" + name;
  require_success(
      torch_call_dispatcher(qualified.c_str(), overload.c_str(), stack.data(), TORCH_ABI_VERSION),
      ("run " + qualified).c_str());
  std::vector<Tensor> tensors;
  for (std::size_t i = 0; i < results; ++i) {
    tensors.emplace_back(reinterpret_cast<AtenTensorHandle>(stack[i]));
  }
  return tensors;
}

void box_results(std::vector<Tensor> results, StableIValue* stack) {
  for (Tensor& result : results) *stack++ = Boxer{}(std::move(result));
}

}  // namespace dilconv::ops
