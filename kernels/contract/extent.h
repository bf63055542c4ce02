#pragma once

#include <algorithm>
#include <cstdint>

namespace convpack {

// An output size as a function of the input's size on the same axis:
// max(minimum, floor((size * multiplier + offset) / divisor)). It is data rather than code so that
// a runtime with symbolic shapes can take it over.
struct Extent {
  static Extent constant(int64_t size) { return {0, size, 1}; }

  int64_t operator()(int64_t size) const {
    return std::max(minimum, (size * multiplier + offset) / divisor);
  }

  int64_t multiplier = 1, offset = 0, divisor = 1;
  int64_t smallest_input = 1;  // On a spatial axis. Anything smaller is refused.
  int64_t minimum = 0;
};

}  // namespace convpack
