#pragma once

#include <cstdint>

namespace convpack {

// An output size as a function of the input's size on the same axis:
// floor((size * multiplier + offset) / divisor). It is data rather than code so that a runtime
// with symbolic shapes can take it over.
struct Extent {
  static Extent constant(int64_t size) { return {0, size, 1}; }

  int64_t operator()(int64_t size) const {
    const int64_t numerator = size * multiplier + offset;
    return numerator / divisor - (numerator % divisor < 0);
  }

  int64_t multiplier = 1, offset = 0, divisor = 1;
};

}  // namespace convpack
