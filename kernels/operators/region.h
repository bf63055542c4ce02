#pragma once

#include "kernels/operators/operator.h"

namespace convpack {

OperatorType region_type();

// As a JSON list: the plan for each set of contiguous inputs on an H100, and the time that making
// it took. The first time includes packing the weights. `sizes` holds the sets' shapes in a row.
std::string describe_plans(std::string_view text, const steps::Weights& weights,
                           const std::vector<int64_t>& sizes);

}  // namespace convpack
