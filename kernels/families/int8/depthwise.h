#pragma once

#include "kernels/families/depthwise/direct.h"

namespace convpack::cuda {

// Of a thread's outputs, by ConvPlan::tile.
constexpr int kByteStripRows[] = {7, 4};
constexpr int kByteStripThreads = 128;

constexpr int byte_strip_width(int stride) { return 4 / stride; }

inline bool suits_depthwise_bytes(const Convolution& conv) {
  const auto& [h, w] = conv.window;
  const bool suits_epilogue =
      conv.is_wide() ? conv.epilogue.residual_place == Residual::kNone : conv.epilogue.is_lean();
  return is_integer(conv.type) && conv.has_usual_epilogue() && conv.variation == nullptr &&
         has_depthwise_vectors(conv) && h.size == 3 && w.size == 3 && h.dilation == 1 &&
         w.dilation == 1 && h.stride == w.stride && w.stride <= 2 && suits_epilogue;
}

void launch_depthwise_bytes(const ConvPlan& plan, const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
