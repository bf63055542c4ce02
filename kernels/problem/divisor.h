#pragma once

#include "kernels/problem/portable.h"

namespace convpack {

// Divides by a run-time constant with one multiplication and a shift. Exact below 2^31.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : value_(value) {
    while ((uint64_t{1} << shift_) < static_cast<uint64_t>(value)) ++shift_;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1);
  }

  struct Result {
    int quotient, remainder;
  };

  CONVPACK_PORTABLE int value() const { return value_; }

  CONVPACK_PORTABLE Result divide(int dividend) const {
    const uint32_t bits = dividend;
#ifdef __CUDA_ARCH__
    const uint32_t high = __umulhi(bits, multiplier_);
#else
    const uint32_t high = (uint64_t{bits} * multiplier_) >> 32;
#endif
    const int quotient = (high + bits) >> shift_;
    return {quotient, dividend - quotient * value_};
  }

 private:
  int value_ = 1;
  uint32_t multiplier_ = 1;
  uint32_t shift_ = 0;
};

}  // namespace convpack
