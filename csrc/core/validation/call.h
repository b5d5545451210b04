// An op's call as validation sees it, and what validation makes of it.
//
// Each describe_* function raises on bad arguments, or says what the op returns. Real and fake
// tensors go through the same function, and so meet the same errors.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <variant>

#include "core/norm_problem.h"
#include "core/validation/size.h"
#include "core/window_problem.h"

namespace dilconv {

struct ArgumentError : std::runtime_error {
  using runtime_error::runtime_error;
};
// An axis that the tensor does not have.
struct AxisError : ArgumentError {
  using ArgumentError::ArgumentError;
};

// Types, devices and layouts go by torch's names, such as "float32", "cuda:0" and "strided".
struct TensorInfo {
  Sizes shape, strides;
  std::string dtype, device, layout = "strided";

  std::size_t ndim() const { return shape.size(); }
};

// The first alternative is None.
using Argument = std::variant<std::monostate, TensorInfo, Size, Sizes, double, bool, std::string>;

// By their names in the op's schema.
class Arguments : public std::map<std::string, Argument> {
 public:
  template <class T>
  const T& get(const std::string& name) const {
    return std::get<T>(at(name));
  }
  // Null for None, and for an argument that this op does not have.
  template <class T>
  const T* optional(const std::string& name) const {
    const auto found = find(name);
    return found == end() ? nullptr : std::get_if<T>(&found->second);
  }
};

// A tensor's axes in memory, from outermost to innermost.
using DimOrder = std::vector<int>;

// A dense tensor on the device of the op's first argument.
struct Result {
  std::string dtype;
  Sizes shape;
  DimOrder order;
};

// How a call with known sizes runs.
struct Work {
  // An argument that the plan reads. It is copied first unless it lies as `form` says.
  struct Input {
    std::string argument;
    int buffer;
    TensorInfo form;
  };
  // Where the plan writes one result. If these are not the result's strides, a copy follows.
  struct Output {
    int result, buffer;
    Sizes strides;
    // When there is nothing to compute, it is filled with this argument, or else this value.
    std::string empty_argument = "";
    double empty_value = 0;
  };
  // The first alternative: no native kernel takes this dtype.
  using Problem = std::variant<std::monostate, ConvProblem, EpilogueGradProblem, WindowProblem,
                               ScatterProblem, ScanProblem, MomentsProblem>;

  std::string op, summary;  // for people
  bool empty = false;
  bool torch_has_op = true;  // as one kernel of its own
  Problem problem{};
  std::vector<Input> inputs{};
  std::vector<Output> outputs{};
  // An integer average: the plan sums, and these divide its last axes toward zero.
  Sizes divisor_shape{};
  std::vector<Index> divisors{};
};

struct Description {
  std::vector<Result> results;
  std::function<Work()> work;  // valid as long as the arguments are
};

}  // namespace dilconv
