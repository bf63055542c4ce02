#include "kernels/problem/image_batch.h"

#include <algorithm>

#include "kernels/problem/require.h"

namespace convpack {

ImageBatch ImageBatch::slice(Axis axis, int64_t first, int64_t count) const {
  ImageBatch part = *this;
  if (sizes[axis] == 1) return part;  // It broadcasts.
  require(first * strides[axis] * element_bits % 8 == 0,
          "a part of a 4-bit tensor starts within a byte");
  part.data += first * strides[axis] * element_bits / 8;
  part.sizes[axis] = count;
  if (count == 1) part.strides[axis] = 0;
  return part;
}

int64_t ImageBatch::image_reach() const {
  int64_t reach = 1;
  for (Axis axis : {kC, kD, kH, kW}) reach += (sizes[axis] - 1) * std::abs(strides[axis]);
  return reach;
}

Volume ImageBatch::narrow() const {
  const auto size = [&](Axis axis) { return static_cast<int>(sizes[axis]); };
  const auto stride = [&](Axis axis) { return static_cast<int>(strides[axis]); };
  return {{data, size(kN), size(kC), size(kH), size(kW), stride(kN), stride(kC), stride(kH),
           stride(kW)},
          size(kD),
          stride(kD)};
}

int64_t images_per_launch(const std::vector<ImageBatch>& batches, int frames) {
  int64_t widest = 1;
  for (const ImageBatch& batch : batches)
    widest = std::max({widest, std::abs(batch.strides[kN]), batch.image_reach()});
  require(widest <= kMaxElements / frames, "one image or clip takes more than the limit of ",
          kMaxElements, " elements");
  return kMaxElements / widest / frames * frames;
}

}  // namespace convpack
