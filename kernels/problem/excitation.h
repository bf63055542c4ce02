// The gate of squeeze-and-excite: each image's channel means, through two small layers.
#pragma once

#include "kernels/problem/epilogue.h"
#include "kernels/problem/variation.h"

namespace convpack {

// `x` is dense and channels-last, in a float type up to fp32.
struct Excitation {
  static constexpr int kMaxChannels = 4096;  // Of either layer.

  DataType type;
  Image x, y;
  int hidden;
  InnerLayer squeeze, excite;
  bool has_constant_weights = false;
};

}  // namespace convpack
