// The steps of the epilogue that only 8-bit tensors have. They serve int8 and uint8 alike.
#pragma once

#include <cmath>
#include <cstring>

#include "kernels/compute/portable.h"

namespace convpack {

struct Requantization {
  // A model may quantize the convolution's own result before it goes on. Its rounding is kept, and
  // the values then arrive in its steps.
  template <int Count>
  CONVPACK_PORTABLE void round_inner(float (&values)[Count]) const {
    if (inner_scale == 0) return;
    CONVPACK_UNROLL
    for (int i = 0; i < Count; ++i) {
      values[i] =
          (fminf(fmaxf(values[i], inner_min), inner_max) + kRounder - kRounder) * inner_scale;
    }
  }

  CONVPACK_PORTABLE float addend(uint8_t residual) const {
    return (static_cast<float>(residual ^ sign_bit) - residual_zero) * residual_scale;
  }

  // In the lowest byte. The zero point comes last, or an odd one would turn ties to odd.
  CONVPACK_PORTABLE uint32_t quantized(float value) const {
    const float rounded = fminf(fmaxf(value * y_reciprocal, y_min), y_max) + kRounder;
    uint32_t bits;
    memcpy(&bits, &rounded, sizeof bits);
    return bits + y_zero_point;
  }

  // Beside this, a float has no fraction left: adding it rounds half to even, into the low bits.
  static constexpr float kRounder = 3 << 22;

  const int* bias = nullptr;
  int sign_bit = 0;  // Flipping it makes a byte unsigned, and keeps the order.
  int x_zero_point = 0, y_zero_point = 0;
  float inner_scale = 0, inner_min = 0, inner_max = 0;
  float residual_scale = 0, residual_zero = 0;   // The second with its sign bit flipped.
  float y_reciprocal = 1, y_min = 0, y_max = 0;  // The bounds count from the zero point.
};

// The zero point's share of a sum may overflow before the bias takes it away again.
CONVPACK_PORTABLE float biased(int sum, int bias) {
  return static_cast<float>(
      static_cast<int>(static_cast<uint32_t>(sum) + static_cast<uint32_t>(bias)));
}

}  // namespace convpack
