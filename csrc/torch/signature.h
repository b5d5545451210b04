// An op's schema, and its arguments on their way to and from torch's dispatcher.
#pragma once

#include "torch/tensor.h"

namespace dilconv::ops {

// The first alternative is None.
using Value =
    std::variant<std::monostate, Tensor, Index, std::vector<Index>, double, bool, std::string>;
using Values = std::vector<Value>;

struct Parameter {
  enum class Type { tensor, integer, integers, real, boolean, text };

  std::string name;
  Type type;
  bool optional;
};

struct Signature {
  std::string name, overload;
  std::vector<Parameter> parameters;
  std::size_t results = 0;  // all are tensors

  explicit Signature(const std::string& schema);

  // -1 if there is no such parameter.
  int position(const std::string& parameter) const;

  // Takes over the arguments that the dispatcher left on a kernel's stack.
  Values unbox(const StableIValue* stack) const;
  // Calls the op of this name in `space`, with as many of the values as it takes.
  std::vector<Tensor> call(const std::string& space, const Values& values) const;
};

// Hands the results over to the dispatcher.
void box_results(std::vector<Tensor> results, StableIValue* stack);

}  // namespace dilconv::ops
