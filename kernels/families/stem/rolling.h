// The commonest first convolution: 3x3 at stride 2 on a channels-first picture, in 16-bit floats or
// bytes.
#pragma once

#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

inline bool suits_rolling_stem(const Convolution& conv) {
  const Epilogue& epilogue = conv.epilogue;
  return (is_half(conv.type) || size_of(conv.type) == 1) && conv.window.is_square(3, 2) &&
         conv.x.stride_w == 1 && conv.pool_after() == nullptr &&
         epilogue.residual_place == Residual::kNone && !epilogue.post_affine &&
         epilogue.allows_vectors(conv.type);
}

void launch_rolling_stem(const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
