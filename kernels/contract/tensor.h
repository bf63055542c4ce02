#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <ostream>

#include "kernels/compute/portable.h"

namespace convpack {

constexpr int kMaxRank = 8;

struct Shape {
  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : rank(static_cast<int>(sizes.size())) {
    std::copy(sizes.begin(), sizes.end(), dims.begin());
  }

  bool operator==(const Shape& other) const {
    return rank == other.rank && std::equal(dims.begin(), dims.begin() + rank, other.dims.begin());
  }

  int rank = 0;
  std::array<int64_t, kMaxRank> dims{};
};

inline std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int axis = 0; axis < shape.rank; ++axis) out << (axis ? ", " : "") << shape.dims[axis];
  return out << ']';
}

// Strides count elements. They need not follow the order of the shape's axes.
struct Tensor {
  static Tensor contiguous(const void* data, const Shape& shape) {
    Tensor tensor{const_cast<void*>(data), shape, {}};
    int64_t stride = 1;
    for (int axis = shape.rank - 1; axis >= 0; --axis) {
      tensor.strides[axis] = stride;
      stride *= shape.dims[axis];
    }
    return tensor;
  }

  void* data;
  Shape shape;
  std::array<int64_t, kMaxRank> strides;
};

}  // namespace convpack
