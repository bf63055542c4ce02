// What a convolution can take over from the layers before and after it. Each part lives in host
// memory, and needs a 16-bit type and dense, channels-last inputs in whole runs of 16 bytes.
#pragma once

#include <vector>

#include "kernels/compute/activation.h"
#include "kernels/compute/window.h"

namespace convpack {

// The input of a 1x1 convolution is several images, channel after channel.
struct Join {
  static constexpr int kMaxInputs = 64;

  std::vector<Image> inputs;
  Window last_window;           // One tap: the strides at which the last input is read.
  const float* norm = nullptr;  // Rows of scale and bias, which a ReLU follows.
};

// A layer whose result stays on the chip. Its epilogue is a scale, a bias and an activation.
struct InnerLayer {
  const void* weights = nullptr;  // Null if there is no such layer.
  const float* table = nullptr;
  Activation activation;
};

// A depthwise convolution with a 1x1 one before it, after it, or both. The last of the layers has
// the convolution's epilogue.
struct DepthwiseBlock {
  // A block keeps all of a pixel's input in shared memory, and all of its output in registers.
  static constexpr int kMaxExpandedChannels = 192, kMaxProjectedFilters = 32;

  InnerLayer expansion, depthwise;
  const void* projection = nullptr;
};

// A max-pool takes the convolution's result, which has no residual.
struct PoolAfter {
  static constexpr int kMaxSize = 4;

  Window window;
  int height, width;  // Of the convolution's own result.
};

}  // namespace convpack
