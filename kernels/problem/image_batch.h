#pragma once

#include <array>
#include <vector>

#include "kernels/problem/volume.h"

namespace convpack {

enum Axis { kN, kC, kH, kW, kD, kAxes };

constexpr Axis kAllAxes[] = {kN, kC, kH, kW, kD};

using Sizes = std::array<int64_t, kAxes>;

// A tensor seen as N, C, D, H, W, of any size.
struct ImageBatch {
  // The part that starts at `first` and holds `count` elements along `axis`.
  ImageBatch slice(Axis axis, int64_t first, int64_t count) const;

  // The distance in elements from the first element of one image to just past its last.
  int64_t image_reach() const;

  // For a batch whose offsets fit an int.
  Volume narrow() const;

  char* data = nullptr;
  int element_bits = 0;
  Sizes sizes{1, 1, 1, 1, 1};
  Sizes strides{};
};

// How many images of these batches one launch can index: whole clips of `frames`.
int64_t images_per_launch(const std::vector<ImageBatch>& batches, int frames = 1);

}  // namespace convpack
