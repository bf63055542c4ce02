// What a convolution can do besides sliding a window over one image. It has at most one of these.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "kernels/problem/epilogue.h"
#include "kernels/problem/planes.h"
#include "kernels/problem/quantizer.h"
#include "kernels/problem/shift_map.h"

namespace convpack {

// The input of a 1x1 convolution is several images, channel after channel, and its `x` gives only
// their sizes. All but the last are dense. Like a Gate and a DepthwiseBlock, it needs a 16-bit type
// and channels-last inputs in whole runs of 16 bytes.
struct Join {
  static constexpr int kMaxInputs = 64;

  std::vector<Image> inputs;
  Window last_window;           // One tap: the strides at which the last input is read.
  const float* norm = nullptr;  // Rows of scale and bias, which a ReLU follows.
};

// A factor for each channel of each image of a 1x1 convolution's input.
struct Gate {
  const void* factors;
};

// Each pixel of a 1x1 convolution's dense input is divided by the deviation of its channels. Each
// filter's weights must add up to zero, so that it does not matter what a kernel subtracts from a
// pixel.
struct PixelNorm {
  static constexpr int kLeastChannels = 32;

  float epsilon;
};

// A layer whose result stays on the chip. Its epilogue is a scale, a bias and an activation.
struct InnerLayer {
  const void* weights = nullptr;  // Null if there is no such layer.
  const float* table = nullptr;
  Activation activation;
};

// A depthwise convolution with a 1x1 one before it, after it, or both. The last of the layers has
// the convolution's epilogue, and `window` and `groups` are the depthwise layer's.
struct DepthwiseBlock {
  // A block keeps all of a pixel's input in shared memory, and all of its output in registers.
  static constexpr int kMaxExpandedChannels = 192, kMaxProjectedFilters = 32;

  InnerLayer expansion, depthwise;
  const void* projection = nullptr;
};

// A 1x1 layer before the convolution, which is 1x1 too. Like a DepthwiseBlock's, its result stays
// on the chip.
struct HiddenLayer {
  InnerLayer layer;
  int channels;
};

// A 1x1 layer with no residual, which reads the convolution's result while that is on the chip.
struct NextLayer {
  const void* weights;
  int filter_stride;
  Epilogue epilogue;
  bool reads_alone;  // Then that result need not be stored.
};

// A 1x1 layer on bytes with only a scale and a bias, whose result is the convolution's residual and
// is never stored. So its y and that residual have no address.
struct Shortcut {
  Image x;
  Window window;
  const void* weights;
  int filter_stride;
  Epilogue epilogue;
};

// At least one of the two.
struct Chained {
  std::optional<Shortcut> shortcut;
  std::optional<NextLayer> next;
};

// A max-pool takes the convolution's result, which has no residual.
struct PoolAfter {
  static constexpr int kMaxSize = 4;

  Window window;
  int height, width;  // Of the convolution's own result.
};

// The input is fp32 or uint8, and each channel is scaled and shifted as it is read. For a layer on
// bytes it is fp32, and is quantized.
struct Conversion {
  DataType type;
  float scale[4], bias[4];
  Quantizer quantizer{};
};

// Around a network's first convolution, which has up to four channels.
struct StemEnds {
  std::optional<Conversion> before;
  std::optional<PoolAfter> after;
};

using Variation = std::variant<ShiftMap, Join, Gate, DepthwiseBlock, StemEnds, Planes, HiddenLayer,
                               PixelNorm, Chained>;

}  // namespace convpack
