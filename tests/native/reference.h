// Convolution and what surrounds it as plain loops over dense arrays, sharing no index code with
// csrc.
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

double evaluate(Function function, double x, double b, double c);
inline double activate(Activation activation, double negative_slope, double x) {
  return evaluate(activation, x, negative_slope, 0);
}

// The means and then the variances of groups of channels, in each sample or over all of them.
Values moments_of(const Values& values, Index batch, Index channels, Index groups, bool per_sample);

// From the activation's argument or its value, whichever EpilogueGradProblem saves.
bool saves_argument(Activation activation);
double derivative(Activation activation, double negative_slope, double saved);

}  // namespace dilconv::test
