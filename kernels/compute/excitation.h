// The gate of squeeze-and-excite: each image's channel means, through two small layers.
#pragma once

#include "kernels/compute/epilogue.h"
#include "kernels/compute/fusion.h"

namespace convpack {

// As for the parts in fusion.h, the type has 16 bits and `x` is dense and channels-last.
struct Excitation {
  static constexpr int kMaxChannels = 4096;  // Of either layer.

  DataType type;
  Image x, y;
  int hidden;
  InnerLayer squeeze, excite;
};

}  // namespace convpack
