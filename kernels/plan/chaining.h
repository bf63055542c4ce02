#pragma once

#include "kernels/plan/plan.h"

namespace convpack::plan {

// It joins launches and not layers, since it depends on where their tensors lie.
constexpr char kChaining[] = "next_pointwise";

// Gives each convolution the 1x1 layer that reads its result, where the cost model expects a gain.
void chain_launches(std::vector<Launch>& launches, const Job& job);

}  // namespace convpack::plan
