// The ops of `torch.ops.dilconv`.
#pragma once

#include "torch/signature.h"

namespace dilconv::ops {

using Describe = Description (*)(const Arguments&);

struct Op {
  std::string schema;
  Describe describe;  // null for the ops of bound.h
  Signature signature{schema};
  // The positions of the arguments that the executor itself acts on, or -1.
  int out = signature.position("out"), frozen = signature.position("frozen");

  // Checks what every op requires of its tensors, then the op's own rules.
  Description validate(const Arguments& arguments) const;
};

const std::vector<Op>& all_ops();
// Throws std::out_of_range if there is none.
const Op& find_op(const std::string& name, const std::string& overload = "");

}  // namespace dilconv::ops
