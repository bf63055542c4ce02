// A transposed convolution falls apart into phases, one for each position of an output pixel
// within the stride. Each is a plain convolution with only the taps that reach it, so no zeros
// are multiplied, and it writes every stride-th pixel.
#pragma once

#include <algorithm>
#include <numeric>

#include "kernels/problem/window.h"

namespace convpack {

// The outputs `o` with `(o + pad_before) % stride == phase`, along one axis.
struct AxisPhase {
  AxisPhase(const WindowAxis& axis, int phase)
      : axis(axis),
        first_output(((phase - axis.pad_before) % axis.stride + axis.stride) % axis.stride) {
    for (int tap = 0; tap < axis.size; ++tap) {
      if (tap * axis.dilation % axis.stride == phase) ++taps, last_tap = tap;
    }
  }

  int outputs(int all) const { return ceil_div(std::max(all - first_output, 0), axis.stride); }

  int tap_step() const { return axis.stride / std::gcd(axis.stride, axis.dilation); }

  // The taps run backwards over the input. With none, one tap beyond the image reads zeros.
  WindowAxis window(int inputs, int outputs) const {
    if (taps == 0) return {1, 1, 1, -inputs, inputs + outputs};
    const int start = (first_output + axis.pad_before - last_tap * axis.dilation) / axis.stride;
    WindowAxis plain{taps, 1, axis.dilation / std::gcd(axis.stride, axis.dilation), -start};
    plain.pad_after = std::max(0, start + outputs - 1 + plain.span() - inputs);
    return plain;
  }

  WindowAxis axis;
  int first_output, taps = 0, last_tap = 0;
};

struct Phase {
  bool has_taps() const { return h.taps > 0 && w.taps > 0; }

  // Of y, or of an image that broadcasts with it.
  Image part_of(Image image, const Image& y, DataType type) const {
    const Pixel first{0, h.first_output, w.first_output};
    image.data = static_cast<char*>(image.data) + int64_t{image.offset(first)} * bits_of(type) / 8;
    image.h = h.outputs(y.h);
    image.w = w.outputs(y.w);
    image.stride_h *= image.h > 1 ? h.axis.stride : 0;
    image.stride_w *= image.w > 1 ? w.axis.stride : 0;
    return image;
  }

  AxisPhase h, w;
};

}  // namespace convpack
