// Describes a convolution's operands to the copy engine. Every box is kSliceBytes wide and lands
// swizzled, as the tensor cores read it. What lies outside a tensor reads as zero.
#pragma once

#include <cuda.h>

#include "kernels/cuda/hopper/layout.h"

namespace convpack::cuda {

struct TensorMaps {
  TensorMaps(const WarpgroupTile& tile, const Convolution& conv);

  CUtensorMap pixels{}, joined_pixels{}, filters{}, y{}, residual{};
  bool pixels_are_rows = false;  // Or else `pixels` is in im2col mode, as `joined_pixels` is.
};

}  // namespace convpack::cuda
