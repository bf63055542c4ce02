#include "kernels/contract/layout.h"

#include <string_view>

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
  for (Axis axis : {kC, kD, kH, kW}) reach += (sizes[axis] - 1) * strides[axis];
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

Layout::Layout(const StringAttribute& attribute) : letters_(attribute.value) {
  checked_choice<bool>(attribute, {{"NCHW", {}},
                                   {"NHWC", {}},
                                   {"NCW", {}},
                                   {"NWC", {}},
                                   {"NC", {}},
                                   {"NCDHW", {}},
                                   {"NDHWC", {}}});
}

Axis Layout::axis_at(int position) const {
  return static_cast<Axis>(std::string_view("NCHWD").find(letters_[position]));
}

Sizes Layout::sizes(const char* input, const Shape& shape) const {
  require(shape.rank == static_cast<int>(letters_.size()), "input '", input, "' has shape ", shape,
          ", but its layout is ", letters_);
  Sizes sizes{1, 1, 1, 1, 1};
  for (int position = 0; position < shape.rank; ++position) {
    sizes[axis_at(position)] = shape.dims[position];
  }
  return sizes;
}

Shape Layout::shape(const Sizes& sizes) const {
  Shape shape;
  shape.rank = static_cast<int>(letters_.size());
  for (int position = 0; position < shape.rank; ++position) {
    shape.dims[position] = sizes[axis_at(position)];
  }
  return shape;
}

ImageBatch Layout::view(const Tensor& tensor, DataType type) const {
  ImageBatch batch{static_cast<char*>(tensor.data), bits_of(type)};
  for (int position = 0; position < tensor.shape.rank; ++position) {
    const int64_t size = tensor.shape.dims[position];
    batch.sizes[axis_at(position)] = size;
    batch.strides[axis_at(position)] = size == 1 ? 0 : tensor.strides[position];
  }
  return batch;
}

}  // namespace convpack
