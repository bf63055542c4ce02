// The choice of a kernel for a weight gradient. It is described as the forward convolution, whose y
// is the gradient that comes in. Both x and y are dense and channels-last, in runs of 8 channels,
// or of 4 for a first layer's x. Each split of the pixels writes its own [filters, depth] of sums
// to `weights`, so no order of the blocks can change a result.
#pragma once

#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

// Its `instance` counts in kGradientInstances.
ConvPlan choose_gradient_plan(const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
