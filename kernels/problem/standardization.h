// A norm by each image's own statistics. A layer norm's rows are images of one pixel.
#pragma once

#include "kernels/problem/epilogue.h"
#include "kernels/problem/row_order.h"

namespace convpack {

enum class Measure { kDeviation, kRms, kLength };

// Along one axis, y has room around it for a reflection of its own, as in ONNX's Pad.
struct Reflection {
  // Where that index has its copy, or else the index itself. None has two.
  CONVPACK_PORTABLE int of(int index, int size) const {
    const int last = size - 1;
    return index <= before ? -index : index >= last - after ? 2 * last - index : index;
  }

  int before = 0, after = 0;
};

// Images are channels-last, and padded to whole runs. x is one row high. The epilogue's images may
// break that row, at multiples of kStrip.
struct Standardization {
  static constexpr int kWidth = 8, kStrip = 4;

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

  CONVPACK_PORTABLE Pixel pixel_of(int image, int index) const {
    const auto [h, w] = columns.divide(index);
    return {image, h, w};
  }

  // Of a result that the epilogue has stored.
  template <class T, int Width>
  CONVPACK_PORTABLE void reflect(const Run<T, Width>& result, Pixel pixel, int channel) const {
    const Image& y = epilogue.y;
    const int h = down.of(pixel.h, y.h), w = across.of(pixel.w, y.w);
    if (h != pixel.h) result.store(y.at<T>({pixel.n, h, pixel.w}, channel));
    if (w != pixel.w) result.store(y.at<T>({pixel.n, pixel.h, w}, channel));
    if (h != pixel.h && w != pixel.w) result.store(y.at<T>({pixel.n, h, w}, channel));
  }

  CONVPACK_PORTABLE bool reflects() const {
    return down.before | down.after | across.before | across.after;
  }

  bool has_rows() const { return x.w == 1 && groups == 1 && x.c <= kMostRowChannels; }

  DataType x_type, type;  // The second is the epilogue's.
  Image x;
  Epilogue epilogue;
  int channels, groups;  // The channels without their padding.
  Measure measure;
  float epsilon;
  void* scratch = nullptr;  // As much as cuda::NormLayout asks for.
  Divisor columns;          // Of y.
  Reflection down, across;

  // Only for rows. If there is an addend, all have one type, and the norm is that of the sums.
  RowOrder order;  // Of x alone.
  Image addend, sums;
};

}  // namespace convpack
