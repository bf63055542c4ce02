// Two 16-bit values in one register.
#pragma once

#include <type_traits>

#include "kernels/problem/portable.h"

namespace convpack::cuda {

template <class T>
using PairOf = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

template <class T>
__device__ __forceinline__ PairOf<T> as_pair(uint32_t bits) {
  return *reinterpret_cast<const PairOf<T>*>(&bits);
}

template <class Pair>
__device__ __forceinline__ uint32_t as_bits(Pair pair) {
  return *reinterpret_cast<const uint32_t*>(&pair);
}

template <class T>
__device__ __forceinline__ float2 widened(uint32_t bits) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(as_pair<T>(bits));
  } else {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
  }
}

template <class T>
__device__ __forceinline__ uint32_t narrowed(float first, float second) {
  if constexpr (std::is_same_v<T, __half>) {
    return as_bits(__floats2half2_rn(first, second));
  } else {
    return as_bits(__floats2bfloat162_rn(first, second));
  }
}

// With a ReLU, which keeps a NaN.
template <class T>
__device__ __forceinline__ uint32_t rectified(float first, float second) {
#if __CUDA_ARCH__ >= 800
  uint32_t bits;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
  }
  return bits;
#else
  return narrowed<T>(larger(first, 0.f), larger(second, 0.f));
#endif
}

}  // namespace convpack::cuda
