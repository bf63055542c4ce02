// Describes a stack of matrices with up to three leading axes to the copy engine.
#pragma once

#include <cuda.h>

#include "kernels/problem/attention.h"

namespace convpack::cuda {

bool suits_map(const Matrices& matrices, int rows);

// Its boxes are `box_rows` of 128 swizzled bytes. An axis that broadcasts has one element.
CUtensorMap map_of_matrices(DataType type, const Matrices& matrices, const Stack& stack, int rows,
                            int columns, int box_rows = 64);

}  // namespace convpack::cuda
