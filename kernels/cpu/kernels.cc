#include "kernels/cpu/kernels.h"

#include "kernels/compute/plain_outputs.h"
#include "kernels/cpu/for_each_output.h"

namespace convpack::cpu {

void convolve(const Convolution& conv) {
  if (conv.join || conv.gate || conv.block || conv.pool) return convolve_fused(conv);
  const Image& y = conv.epilogue.y;
  if (conv.is_wide() || conv.is_mixed()) {
    return with_plain_output(conv, [&](const auto& output) { for_each_output(y, output, 2); });
  }
  if (conv.planes != nullptr) {
    return with_float_type(conv.type, [&](auto element) {
      for_each_output(y, VolumeOutput<decltype(element), 1>{conv});
    });
  }
  with_element_type(conv.type, [&](auto element) {
    using T = decltype(element);
    if (conv.shift != nullptr) {
      for_each_output(y, ShiftConvOutput<T>{conv});
    } else if (conv.depthwise()) {
      for_each_output(y, DepthwiseOutput<T, 1>{conv});
    } else {
      for_each_output(y, DenseOutput<T>{conv});
    }
  });
}

void requantize(const Requantizing& requantizing) {
  const Image& y = requantizing.y.image;
  bits_of(requantizing.y.type) == 4 ? for_each_output(y, RequantizedOutput<2>{requantizing}, 2)
                                    : for_each_output(y, RequantizedOutput<1>{requantizing});
}

void normalize(const Normalization& norm) {
  with_float_type(norm.type, [&](auto element) {
    for_each_output(norm.epilogue.y, NormalizedOutput<decltype(element), 1>{norm});
  });
}

void pool(const Pooling& pooling) {
  with_element_type(pooling.type, [&](auto element) {
    for_each_output(pooling.y, PooledOutput<decltype(element), 1>{pooling});
  });
}

void shift(const Shifting& shifting) {
  with_float_type(shifting.type, [&](auto element) {
    for_each_output(shifting.y, ShiftedOutput<decltype(element), 1>{shifting});
  });
}

void magnify(const Magnification& magnification) {
  with_float_type(magnification.type, [&](auto element) {
    for_each_output(magnification.y, MagnifiedOutput<decltype(element), 1>{magnification});
  });
}

}  // namespace convpack::cpu
