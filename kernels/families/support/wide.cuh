#pragma once

#include <cstdint>

namespace convpack::cuda {

// In one instruction. From C++, the compiler makes a narrow product or shifts, and then carries.
__device__ __forceinline__ int64_t plus_product(int64_t sum, int first, int second) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(sum) : "r"(first), "r"(second));
  return sum;
}

}  // namespace convpack::cuda
