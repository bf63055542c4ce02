#pragma once

#include <vector>

#include "kernels/direct/context.h"
#include "kernels/problem/portable.h"

namespace convpack::direct {

// The target has `size` elements along it, of which those from `valid` on become zeros.
struct CopyAxis {
  int size, valid;
  int from, to;  // Strides.
};

// Between any two layouts, of up to six axes.
void copy(const Context& context, DataType type, const void* source, void* target,
          std::vector<CopyAxis> axes);

}  // namespace convpack::direct
