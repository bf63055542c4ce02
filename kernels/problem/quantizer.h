#pragma once

#include "kernels/problem/strided.h"

namespace convpack {

// From floats to the integers of a grid, as QuantizeLinear gives them.
class Quantizer {
 public:
  static bool suits(const Format& grid) { return grid.scale > 1e-30f && grid.scale < 1e30f; }

  explicit Quantizer(const Format& grid = {})
      : step_(grid.scale),
        reciprocal_(1 / grid.scale),
        lowest_((grid.lowest - grid.zero) * grid.scale),
        highest_((grid.highest - grid.zero) * grid.scale),
        zero_(kRounder - grid.zero) {}

  CONVPACK_PORTABLE float operator()(float x) const { return steps(x) + kRounder - zero_; }

  // The integer is in the low bits.
  CONVPACK_PORTABLE float beside_rounder(float x) const {
    return steps(x) + kRounder + (kRounder - zero_);
  }

 private:
  // One correction by the remainder rounds the quotient as a division would (Markstein, 1990).
  CONVPACK_PORTABLE float steps(float x) const {
    x = fminf(fmaxf(x, lowest_), highest_);
    const float rough = x * reciprocal_;
    return fmaf(fmaf(-rough, step_, x), reciprocal_, rough);
  }

  float step_, reciprocal_, lowest_, highest_, zero_;
};

}  // namespace convpack
