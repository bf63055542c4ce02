#pragma once

#include <optional>

#include "kernels/problem/epilogue.h"

namespace convpack {

// The epilogue alone, as for a batch norm whose statistics the table holds.
struct Normalization {
  DataType type;
  Image x;
  Epilogue epilogue;
  std::optional<float> epsilon;  // If set, x is first normalized by the batch's own statistics.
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
