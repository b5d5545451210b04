// Convolution and its epilogue as plain loops over dense arrays, sharing no index code with csrc.
#pragma once

#include "tensor.h"

namespace dilconv::test {

struct Sums {
  Values values;
  double norm = 0;  // the L2 norm that they would have if no terms cancelled or reinforced
};

// The pass's result, before any epilogue. The array that it writes gives only its size.
Sums convolve(const ConvProblem& problem, const Values& input, const Values& weight,
              const Values& output);

double activate(Activation activation, double negative_slope, double x);

// From the activation's argument or its value, whichever EpilogueGradProblem saves.
bool saves_argument(Activation activation);
double derivative(Activation activation, double negative_slope, double saved);

}  // namespace dilconv::test
