#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>

#include "kernels/problem/size.h"
#include "kernels/problem/strided.h"

namespace convpack {

struct Shape {
  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : rank(static_cast<int>(sizes.size())) {
    std::copy(sizes.begin(), sizes.end(), dims.begin());
  }

  static Shape known(const SymbolicShape& sizes) {
    Shape shape;
    for (Size size : sizes) shape.dims[shape.rank++] = size.value();
    return shape;
  }

  SymbolicShape symbolic() const { return {dims.begin(), dims.begin() + rank}; }

  bool operator==(const Shape& other) const {
    return rank == other.rank && std::equal(dims.begin(), dims.begin() + rank, other.dims.begin());
  }
  bool operator!=(const Shape& other) const { return !(*this == other); }

  int64_t& operator[](int axis) { return dims[axis]; }
  int64_t operator[](int axis) const { return dims[axis]; }

  // Of the axes from `first` on.
  int64_t elements(int first = 0) const {
    int64_t count = 1;
    for (int axis = first; axis < rank; ++axis) count *= dims[axis];
    return count;
  }

  int rank = 0;
  std::array<int64_t, kMaxRank> dims{};
};

inline std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  return out << shape.symbolic();
}

// Strides count elements. They need not follow the order of the shape's axes.
struct Tensor {
  static Tensor contiguous(const void* data, const Shape& shape) {
    Tensor tensor{const_cast<void*>(data), shape, {}};
    for (int axis = 0; axis < shape.rank; ++axis) tensor.strides[axis] = shape.elements(axis + 1);
    return tensor;
  }

  void* data;
  Shape shape;
  std::array<int64_t, kMaxRank> strides;
};

}  // namespace convpack
