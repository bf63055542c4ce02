// Images with a third spatial axis.
#pragma once

#include <optional>

#include "kernels/problem/image.h"

namespace convpack {

struct Voxel {
  CONVPACK_PORTABLE Pixel pixel() const { return {n, h, w}; }

  int n, d, h, w;
};

// As an Image, it is the first plane of each volume.
struct Volume : Image {
  CONVPACK_PORTABLE int voxels() const { return pixels() * d; }

  CONVPACK_PORTABLE int offset_of(Voxel voxel, int channel) const {
    return offset(voxel.pixel()) + voxel.d * stride_d + channel * stride_c;
  }

  Image plane(int index, DataType type) const {
    Image image = *this;
    image.data = static_cast<char*>(data) + int64_t{index} * stride_d * size_of(type);
    return image;
  }

  // As one image, with plane below plane, if its rows then lie at even distances.
  std::optional<Image> stacked() const {
    if (d > 1 && h > 1 && stride_d != int64_t{h} * stride_h) return std::nullopt;
    Image image = *this;
    image.h = d * h, image.stride_h = h > 1 ? stride_h : stride_d;
    return image;
  }

  int d = 1, stride_d = 0;
};

}  // namespace convpack
