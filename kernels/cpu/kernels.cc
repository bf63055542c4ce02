#include "kernels/cpu/kernels.h"

namespace convpack::cpu {
namespace {

template <class Output>
void for_each_output(const Image& y, const Output& output) {
  const PixelIndexer indexer(y.h, y.w);
  for (int index = 0; index < y.pixels(); ++index) {
    const Pixel pixel = indexer(index);
    for (int channel = 0; channel < y.c; ++channel) output(pixel, channel);
  }
}

}  // namespace

void convolve(const Convolution& conv) {
  if (conv.join || conv.gate || conv.block || conv.pool) return convolve_fused(conv);
  if (conv.shift != nullptr) {
    return with_float_type(conv.type, [&](auto element) {
      for_each_output(conv.epilogue.y, ShiftConvOutput<decltype(element)>{conv});
    });
  }
  with_element_type(conv.type, [&](auto element) {
    using T = decltype(element);
    if (conv.depthwise()) {
      for_each_output(conv.epilogue.y, DepthwiseOutput<T, 1>{conv});
    } else {
      for_each_output(conv.epilogue.y, DenseOutput<T>{conv});
    }
  });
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
