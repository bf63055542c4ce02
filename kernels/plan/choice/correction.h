// The estimates leave much out. So for each kernel, scripts/fit_costs.py fits the logarithm of its
// true time over its estimate, as a weighted sum of a problem's traits.
#pragma once

#include <array>

#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

// Each lies between 0 and 1, so that a problem unlike any that was timed gets no wild correction.
using Traits = std::array<float, 20>;

// A tactic without its splits. A kernel has a correction for floats, and another for bytes.
int correction_key(const ConvPlan& plan, const Convolution& conv);

Traits traits_of(const ConvPlan& plan, const Convolution& conv, const Device& device,
                 double modelled);

}  // namespace convpack::cuda
