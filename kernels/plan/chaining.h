#pragma once

#include "kernels/plan/plan.h"

namespace convpack::plan {

// They join launches and not layers, since they depend on where the tensors lie. Both need the cost
// model to expect a gain.
constexpr char kChainsShortcut[] = "byte_shortcut", kChainsNext[] = "next_pointwise";

// Gives each convolution on bytes the 1x1 layer that computes its residual.
void chain_shortcuts(std::vector<Launch>& launches, const Job& job);

// Gives each convolution the 1x1 layer that reads its result.
void chain_next_layers(std::vector<Launch>& launches, const Job& job);

}  // namespace convpack::plan
