// One plain loop for each kind of problem. They keep a CPU session alive once the library is
// registered, and let tests run plans without a GPU. They are not fast.
#pragma once

#include "kernels/problem/problem.h"

namespace convpack::reference {

void run(const Convolution&);
void run(const Excitation&);
void run(const Mapping&);
void run(const Normalization&);
void run(const Pooling&);
void run(const Reducing&);
void run(const Requantizing&);
void run(const Resampling&);
void run(const Shifting&);
void run(const Standardization&);
void run(const Multiplication&);
void run(const Attention&);

// For a convolution whose variation adds layers to it.
void convolve_layers(const Convolution& conv);

// With its partial means.
void convolve_and_average(Convolution conv);

// As families/gradient/plan.h describes it, in one split.
template <class Sum>
void weight_gradient(const Convolution& conv, Sum* sums);

}  // namespace convpack::reference
