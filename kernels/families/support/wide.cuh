// What the kernels on 16-bit integers share.
#pragma once

#include "kernels/problem/requantization.h"

namespace convpack::cuda {

// In one instruction. From C++, the compiler makes a narrow product or shifts, and then carries.
__device__ __forceinline__ int64_t plus_product(int64_t sum, int first, int second) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(sum) : "r"(first), "r"(second));
  return sum;
}

template <class Short>
__device__ __forceinline__ uint32_t packed_shorts(const Requantization& grid, const float* two) {
  return __byte_perm(grid.short_bits(two[0]), grid.short_bits(two[1]), 0x5410) ^
         (std::is_signed_v<Short> ? 0x80008000 : 0);
}

}  // namespace convpack::cuda
