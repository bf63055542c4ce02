#pragma once

#include "kernels/problem/attribute.h"
#include "kernels/problem/image_batch.h"
#include "kernels/problem/tensor.h"

namespace convpack {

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
