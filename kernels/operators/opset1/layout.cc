#include "kernels/operators/opset1/layout.h"

#include <string_view>

namespace convpack {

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
