// A shift alone, and in front of a 1x1 convolution.
#pragma once

#include "kernels/problem/convolution.h"

namespace convpack {

struct Shifting {
  DataType type;
  Image x, y;
  Window window;  // One tap: only its strides matter.
  ShiftMap map;
  int zero_point = 0;
};

template <class T, int Width>
struct ShiftedOutput {
  Shifting shift;

  CONVPACK_PORTABLE void operator()(Pixel pixel, int channel) const {
    shift.map.read<T, Width>(shift.x, shift.window.origin(pixel), channel, T(shift.zero_point))
        .store(shift.y.at<T>(pixel, channel));
  }
};

// One output of a shift-conv, with no regard for speed.
template <class T>
struct ShiftConvOutput {
  Convolution conv;

  void operator()(Pixel pixel, int filter) const {
    const auto* weights =
        static_cast<const WeightOf<T>*>(conv.weights) + filter * conv.filter_stride;
    SumOf<T> sum[1] = {};
    for (int c = 0; c < conv.x.c; ++c) {
      const auto x = conv.part<ShiftMap>()->template read<T, 1>(conv.x, conv.window.origin(pixel),
                                                                c, conv.padding<T>());
      sum[0] += static_cast<SumOf<T>>(x.element[0]) * static_cast<SumOf<T>>(weights[c]);
    }
    conv.epilogue.finish<T>(sum, pixel, filter);
  }
};

}  // namespace convpack
