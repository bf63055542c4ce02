#pragma once

#include "kernels/compute/volume.h"
#include "kernels/contract/attribute.h"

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

// The order of the axes in a tensor's shape. Axes that it lacks have one element.
class Layout {
 public:
  Layout() = default;
  explicit Layout(const StringAttribute& attribute);

  int spatial_rank() const { return static_cast<int>(letters_.size()) - 2; }

  bool is_nchw() const { return letters_ == "NCHW"; }
  bool is_nhwc() const { return letters_ == "NHWC"; }
  Axis axis_at(int position) const;
  int position_of(Axis axis) const { return static_cast<int>(letters_.find("NCHWD"[axis])); }

  Sizes sizes(const char* input, const Shape& shape) const;
  Shape shape(const Sizes& sizes) const;
  ImageBatch view(const Tensor& tensor, DataType type) const;

 private:
  std::string letters_;
};

inline Layout checked_residual_layout(const StringAttribute& attribute, int spatial_rank) {
  const Layout layout(attribute);
  require(layout.spatial_rank() == spatial_rank, "attribute '", attribute.name,
          "' names other axes than the output has");
  return layout;
}

}  // namespace convpack
