// Work on stacks of matrices that are both activations: their product, and attention.
#pragma once

#include "kernels/problem/divisor.h"

namespace convpack {

constexpr int kStackRank = 4;

// Strides count elements, and are 0 where it broadcasts.
struct Matrices {
  void* data = nullptr;
  int row_stride = 0, column_stride = 1;
  int64_t strides[kStackRank] = {};  // Along the axes of a Stack.
};

// The axes that lead the matrices, from the fastest.
struct Stack {
  struct Position {
    template <class T>
    CONVPACK_PORTABLE T* row(const Matrices& matrices, int index) const {
      int64_t offset = int64_t{index} * matrices.row_stride;
      CONVPACK_UNROLL
      for (int axis = 0; axis < kStackRank; ++axis)
        offset += coordinates[axis] * matrices.strides[axis];
      return static_cast<T*>(matrices.data) + offset;
    }

    int coordinates[kStackRank];
  };

  CONVPACK_PORTABLE Position at(int index) const {
    Position position;
    CONVPACK_UNROLL
    for (int axis = 0; axis < kStackRank; ++axis) {
      const auto [rest, coordinate] = sizes[axis].divide(index);
      position.coordinates[axis] = coordinate, index = rest;
    }
    return position;
  }

  int count = 1;
  Divisor sizes[kStackRank];
};

// In both problems, each row of an operand or of y starts on 16 bytes, and has adjacent elements.
// y's rows get zeros up to a multiple of 8 elements.

// y = a times the transpose of b, times the scale.
struct Multiplication {
  DataType type, y_type;  // The second is the first, or fp32.
  Stack stack;
  Matrices a, b, y;
  int rows, columns, depth;
  float scale;  // Finite, so that the zeros stay.
};

// As docs/regions.md defines it.
struct Attention {
  DataType type;
  Stack stack;
  Matrices q, k, v, y;
  int queries, keys, depth, columns;
  float scale;

  // Both are optional. The bias has rows like an operand's, and the mask any strides.
  Matrices bias, mask;
  DataType bias_type;  // That of the operands, or fp32.
  float fill;
  bool is_causal, turns_nan_to_zero;
};

}  // namespace convpack
