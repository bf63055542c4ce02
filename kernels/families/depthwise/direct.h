#pragma once

#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

constexpr int kDepthwiseStrip = 4;

// Whether each thread can take a run of channels.
inline bool has_depthwise_vectors(const Convolution& conv, int multiplier = 1) {
  return conv.group_filters() == multiplier &&
         conv.x.has_runs_of(run_bytes(conv.type) / multiplier, conv.type) &&
         is_aligned(conv.weights, kVectorBytes) && conv.epilogue.allows_vectors(conv.type);
}

inline bool has_unrolled_window(const Window& window) {
  const int size = window.w.size;
  return window.h.size == size && (size == 3 || size == 5 || size == 7);
}

inline bool allows_strips(const Window& window) {
  return window.w.dilation == 1 && window.w.stride <= 2;
}

void launch_direct_depthwise(const ConvPlan& plan, const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
