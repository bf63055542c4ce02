#pragma once

#include "kernels/problem/size.h"

namespace convpack {

// An output size as a function of the input's size on the same axis:
// max(minimum, floor((size * multiplier + offset) / divisor)).
struct Extent {
  static Extent constant(int64_t size) { return {0, size, 1}; }

  Size of(Size size) const {
    const Size result = floor_div(size * multiplier + offset, divisor);
    return result.is_known() || minimum > 0 ? largest(result, minimum) : result;
  }

  int64_t operator()(int64_t size) const { return of(size).value(); }

  int64_t multiplier = 1, offset = 0, divisor = 1;
  int64_t smallest_input = 1;  // On a spatial axis. Anything smaller is refused.
  int64_t minimum = 0;
};

}  // namespace convpack
