// The convolution kernels that exist, and the choice among them. Nothing here touches the GPU.
#pragma once

#include <string>
#include <vector>

#include "kernels/compute/convolution.h"
#include "kernels/cuda/queue.h"

namespace convpack::cuda {

enum class ConvPath {
  // The implicit GEMM, by the way that it loads pixels.
  kPointwise,
  kWindow,
  kWindowWords,
  kGather,
  kShift,
  kAnyShift,
  // Kernels of their own.
  kStem,
  kDepthwiseStrip,
  kDepthwisePixel,
  kDepthwiseAny,
};

struct ConvPlan {
  // For example "window_128x64", "pointwise_32x32_split4" or "stem".
  std::string name() const;

  // Stored engines hold these, so paths and tiles keep their numbers: new ones go at the end.
  int tactic() const { return 1000 * (1 + static_cast<int>(path)) + 10 * tile + splits; }

  ConvPath path;
  int tile = 0;    // Into kGemmTiles.
  int splits = 1;  // Blocks of a cluster that share the depth of one tile.
};

// Every plan that computes `conv` correctly. There is always one.
std::vector<ConvPlan> conv_candidates(const Convolution& conv, const Queue& queue);

// Only the order of one problem's estimates has a meaning.
double estimated_cost(const ConvPlan& plan, const Convolution& conv, const Device& device);

ConvPlan choose_conv_plan(const Convolution& conv, const Queue& queue);

void run_conv_plan(const ConvPlan& plan, const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
