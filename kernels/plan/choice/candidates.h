// The convolution kernels that exist, and the choice among them. Nothing here touches the GPU.
#pragma once

#include <string>
#include <vector>

#include "kernels/device/queue.h"
#include "kernels/problem/convolution.h"

namespace convpack::cuda {

// Stored engines hold these numbers, so new paths go at the end.
enum class ConvPath {
  // The implicit GEMM on warps, by the way that it loads pixels.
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
  kDepthwiseTiled,
  kDepthwiseBanded,
  kGrouped,
  // The implicit GEMM on warps again.
  kJoin,
  kGated,
  // The implicit GEMM on warpgroups.
  kTma,
  kTmaShift,
  // The implicit GEMM on warps again.
  kVolume,
  kAnyVolume,
  kUnpack,
  kWindowPairs,  // For the weight gradient alone.
  // Kernels of their own.
  kPlain,
  kStreamed,
  kDepthwiseBytes,
  // The implicit GEMM on warpgroups again.
  kHalo,
  // The implicit GEMM on warps again.
  kShorts,
  // Kernels of their own.
  kDepthwiseRolling,
  kNarrow,
  kHidden,
  kPooledStem,
  // The implicit GEMM on warpgroups again.
  kTmaAdjusted,
  // Kernels of their own.
  kResident,
  kRollingStem,
};

struct ConvPlan {
  // For example "window_128x64", "pointwise_32x32_split4" or "stem". Tuning files hold these.
  std::string name() const;

  int tactic() const { return 1000 * (1 + static_cast<int>(path)) + 10 * tile + splits; }

  bool uses_warpgroups() const {
    return path == ConvPath::kTma || path == ConvPath::kTmaShift || path == ConvPath::kTmaAdjusted;
  }

  ConvPath path;
  int tile = 0;  // Into the path's list of shapes.
  // Blocks of a cluster that share the depth of one tile. For a kDepthwiseTiled with no projection,
  // chunks to a block. For kStreamed and kResident, groups of filters to a block. For
  // kDepthwiseRolling, warps.
  int splits = 1;
  int instance = -1;  // Into kGemmInstances, for an implicit GEMM.
};

const char* name_of(ConvPath path);

// The widest loads that the problem allows a GEMM on warps. Narrower ones are never faster.
ConvPath warp_path(const Convolution& conv, const Queue& queue);

// Every plan that computes `conv` correctly. There is always one.
std::vector<ConvPlan> conv_candidates(const Convolution& conv, const Queue& queue);

// Only the order of one problem's estimates has a meaning.
double estimated_cost(const ConvPlan& plan, const Convolution& conv, const Device& device);

// The candidates, from the lowest estimate up.
std::vector<ConvPlan> ranked_candidates(const Convolution& conv, const Queue& queue);

// A tuning file may also hold the problem under one of `aliases`.
ConvPlan choose_conv_plan(const Convolution& conv, const Queue& queue,
                          const std::vector<std::string>& aliases = {});

void run_conv_plan(const ConvPlan& plan, const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
