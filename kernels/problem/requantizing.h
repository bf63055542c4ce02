// What a quantized model does between its convolutions: it dequantizes, computes in fp32, and
// quantizes again.
#pragma once

#include "kernels/problem/activation.h"
#include "kernels/problem/any_type.h"
#include "kernels/problem/pooling.h"

namespace convpack {

// Floats have the default grid.
struct GridImage {
  // Channels beyond the image's are zeros.
  template <int Width>
  CONVPACK_PORTABLE void read(float (&values)[Width], Pixel pixel, int channel,
                              int channels) const {
    load_any(values, type, image.data, image.offset(pixel) + channel * image.stride_c,
             image.stride_c, channels - channel);
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) values[i] = (values[i] - zero) * scale;
  }

  Image image;
  DataType type;
  float scale = 1, zero = 0;
};

struct Requantizing {
  enum Operation { kCopy, kAdd, kMultiply, kPool };

  GridImage x, y;
  Operation operation = kCopy;
  GridImage other;
  Activation activation;
  Window window;  // For kPool, with no dilation.
  Reduction reduction = Reduction::kMax;
  bool count_padding = false;
};

// More than one channel needs a y with such runs.
template <int Width>
struct RequantizedOutput {
  Requantizing r;

  CONVPACK_PORTABLE void operator()(Pixel pixel, int channel) const {
    float values[Width];
    r.operation == r.kPool ? pool(values, pixel, channel)
                           : r.x.read(values, pixel, channel, r.x.image.c);
    if (r.operation == r.kAdd || r.operation == r.kMultiply) {
      float others[Width];
      r.other.read(others, pixel, channel, r.x.image.c);
      CONVPACK_UNROLL
      for (int i = 0; i < Width; ++i)
        values[i] = r.operation == r.kAdd ? values[i] + others[i] : values[i] * others[i];
    }
    r.activation.apply(values);
    store(values, pixel, channel);
  }

  CONVPACK_PORTABLE void store(float (&values)[Width], Pixel pixel, int channel) const {
    if (is_integer(r.y.type)) {
      CONVPACK_UNROLL
      for (int i = 0; i < Width; ++i) values[i] = rintf(values[i] / r.y.scale) + r.y.zero;
    }
    const Image& y = r.y.image;
    store_any(r.y.type, y.data, y.offset(pixel) + channel * y.stride_c, values);
  }

 private:
  CONVPACK_PORTABLE void pool(float (&values)[Width], Pixel pixel, int channel) const {
    const Image& x = r.x.image;
    const Pixel origin = r.window.origin(pixel);
    const auto end = [](int first, int size, int limit) {
      return first + size < limit ? first + size : limit;
    };
    const int top = origin.h > 0 ? origin.h : 0, bottom = end(origin.h, r.window.h.size, x.h);
    const int left = origin.w > 0 ? origin.w : 0, right = end(origin.w, r.window.w.size, x.w);
    PoolTotal<Width> total(r.reduction);
    for (int row = top; row < bottom; ++row) {
      for (int column = left; column < right; ++column) {
        r.x.read(values, {pixel.n, row, column}, channel, x.c);
        total.include(values);
      }
    }
    const int padded = (end(origin.h, r.window.h.size, x.h + r.window.h.pad_after) - origin.h) *
                       (end(origin.w, r.window.w.size, x.w + r.window.w.pad_after) - origin.w);
    const int count = r.count_padding ? padded : (bottom - top) * (right - left);
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i)
      values[i] = r.reduction == Reduction::kMax ? total.value[i] : total.value[i] / count;
  }
};

}  // namespace convpack
