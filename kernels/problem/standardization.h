// A norm by each image's own statistics. A layer norm's rows are images of one pixel.
#pragma once

#include "kernels/problem/epilogue.h"

namespace convpack {

enum class Measure { kDeviation, kRms, kLength };

// Images are channels-last, one row high, and padded to whole runs.
struct Standardization {
  static constexpr int kWidth = 8;

  // A warp holds so many in its registers, and then needs no second pass.
  static constexpr int kMostRowChannels = 2048;

  // Normalizes a value as (value - center) * factor.
  struct alignas(8) Factors {
    float center, factor;
  };

  // `moments` are those of `count` elements.
  CONVPACK_PORTABLE Factors factors_of(Moments moments, float count) const {
    if (measure == Measure::kDeviation)
      return {moments.mean, 1 / sqrtf(moments.spread / count + epsilon)};
    const float squares = moments.spread + count * moments.mean * moments.mean;
    return {0, 1 / (measure == Measure::kRms ? sqrtf(squares / count + epsilon)
                                             : larger(sqrtf(squares), epsilon))};
  }

  bool has_rows() const { return x.w == 1 && groups == 1 && x.c <= kMostRowChannels; }

  DataType x_type, type;  // The second is the epilogue's.
  Image x;
  Epilogue epilogue;
  int channels, groups;  // The channels without their padding.
  Measure measure;
  float epsilon;
  void* scratch = nullptr;  // As much as cuda::NormLayout asks for.
};

}  // namespace convpack
