#pragma once

#include "kernels/problem/image.h"

namespace convpack {

struct WindowAxis {
  int size = 1, stride = 1, dilation = 1, pad_before = 0, pad_after = 0;

  CONVPACK_PORTABLE int origin(int output) const { return output * stride - pad_before; }
  CONVPACK_PORTABLE int span() const { return (size - 1) * dilation + 1; }

  // That so many adjacent outputs read.
  int64_t inputs_for(int outputs) const { return int64_t{outputs - 1} * stride + span(); }
};

// The part of the input that one output pixel of a convolution or a pool reads.
struct Window {
  WindowAxis h, w;

  CONVPACK_PORTABLE int taps() const { return h.size * w.size; }

  bool has_padding() const { return h.pad_before | h.pad_after | w.pad_before | w.pad_after; }
  bool is_pointwise() const { return taps() == 1 && !has_padding(); }

  bool is_square(int size, int stride) const {
    return h.size == size && w.size == size && h.stride == stride && w.stride == stride &&
           h.dilation == 1 && w.dilation == 1;
  }

  bool reads_each_pixel_once() const { return is_pointwise() && h.stride == 1 && w.stride == 1; }

  CONVPACK_PORTABLE Pixel origin(Pixel output) const {
    return {output.n, h.origin(output.h), w.origin(output.w)};
  }

  CONVPACK_PORTABLE Pixel tap(Pixel origin, int row, int column) const {
    return {origin.n, origin.h + row * h.dilation, origin.w + column * w.dilation};
  }
};

}  // namespace convpack
