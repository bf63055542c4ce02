#pragma once

#include "kernels/compute/epilogue.h"

namespace convpack {

// An inference-time batch norm is the epilogue alone: the table holds its folded statistics.
struct Normalization {
  DataType type;
  Image x;
  Epilogue epilogue;
};

template <class T, int Width>
struct NormalizedOutput {
  Normalization norm;

  CONVPACK_PORTABLE void operator()(Pixel pixel, int channel) const {
    const auto x = Run<T, Width>::load(norm.x.at<const T>(pixel, channel));
    float values[Width];
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) values[i] = x[i];
    norm.epilogue.finish<T>(values, pixel, channel);
  }
};

}  // namespace convpack
