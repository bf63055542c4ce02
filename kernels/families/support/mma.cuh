// One 16x8 product over 32 bytes of depth, for each type and GPU. Counted in bytes, all types share
// their layouts.
#pragma once

#include "kernels/problem/portable.h"

namespace convpack::cuda {

// The tensor cores would cut the low bits of an fp32 operand off, which biases every sum.
template <class T>
__device__ __forceinline__ void round_operands(uint32_t (&fragments)[4]) {
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for ([[maybe_unused]] uint32_t& bits : fragments) {
#if __CUDA_ARCH__ >= 900
      asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#elif __CUDA_ARCH__ >= 800
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
    }
  }
}

// Each of these is for bytes of either sign, and `product` takes their types.
#define CONVPACK_BY_SIGNS(product)                     \
  if constexpr (SignedA && SignedB) product("s8.s8");  \
  if constexpr (SignedA && !SignedB) product("s8.u8"); \
  if constexpr (!SignedA && SignedB) product("u8.s8"); \
  if constexpr (!SignedA && !SignedB) product("u8.u8")

#if __CUDA_ARCH__ >= 800

#define CONVPACK_MMA(shape, types, sum)                                  \
  asm("mma.sync.aligned." shape ".row.col." types                        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

#define CONVPACK_BYTE_MMA(types) CONVPACK_MMA("m16n8k32", "s32." types ".s32", "+r")

#define CONVPACK_SHORT_MMA(types)                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.s32." types               \
      ".s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"   \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(b))

template <bool SignedA, bool SignedB>
__device__ __forceinline__ void multiply_sixteen_bytes(int (&sums)[4], const uint32_t (&a)[2],
                                                       uint32_t b) {
  CONVPACK_BY_SIGNS(CONVPACK_SHORT_MMA);
}

template <bool SignedA, bool SignedB>
__device__ __forceinline__ void multiply_bytes(int (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                               uint32_t b1) {
  CONVPACK_BY_SIGNS(CONVPACK_BYTE_MMA);
}

template <class T>
__device__ __forceinline__ void multiply_floats(float (&sums)[4], const uint32_t (&a)[4],
                                                uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, __half>) {
    CONVPACK_MMA("m16n8k16", "f32.f16.f16.f32", "+f");
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    CONVPACK_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
  } else {
    CONVPACK_MMA("m16n8k8", "f32.tf32.tf32.f32", "+f");
  }
}

#undef CONVPACK_MMA
#undef CONVPACK_BYTE_MMA

#else  // sm_75 has smaller products, and only for fp16 and bytes.

#define CONVPACK_SHORT_MMA(types)                                                          \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
      : "+r"(sums[2 * half]), "+r"(sums[2 * half + 1])                                     \
      : "r"(a[half]), "r"(b))

template <bool SignedA, bool SignedB>
__device__ __forceinline__ void multiply_sixteen_bytes(int (&sums)[4], const uint32_t (&a)[2],
                                                       uint32_t b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    CONVPACK_BY_SIGNS(CONVPACK_SHORT_MMA);
  }
}

template <bool SignedA, bool SignedB>
__device__ __forceinline__ void multiply_bytes(int (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                               uint32_t b1) {
  multiply_sixteen_bytes<SignedA, SignedB>(sums, {a[0], a[1]}, b0);
  multiply_sixteen_bytes<SignedA, SignedB>(sums, {a[2], a[3]}, b1);
}

// In plain arithmetic, so that a model in bf16 or fp32 is slow but right. A call keeps it small.
template <class T>
__device__ __noinline__ float4 multiply_by_shuffles(float4 sums, uint4 a, uint2 b) {
  const int lane = threadIdx.x % 32;
  const auto dot = [](uint32_t x, uint32_t y) {
    if constexpr (sizeof(T) == 4) return __uint_as_float(x) * __uint_as_float(y);
    return __uint_as_float(x << 16) * __uint_as_float(y << 16) +
           __uint_as_float(x & 0xffff0000) * __uint_as_float(y & 0xffff0000);
  };
#pragma unroll
  for (int word = 0; word < 8; ++word) {
    const int row = lane / 4 * 4 + word % 4, column = lane % 4 * 8 + word % 4;
    const uint32_t upper = __shfl_sync(~0u, word < 4 ? a.x : a.z, row),
                   lower = __shfl_sync(~0u, word < 4 ? a.y : a.w, row),
                   left = __shfl_sync(~0u, word < 4 ? b.x : b.y, column),
                   right = __shfl_sync(~0u, word < 4 ? b.x : b.y, column + 4);
    sums = {sums.x + dot(upper, left), sums.y + dot(upper, right), sums.z + dot(lower, left),
            sums.w + dot(lower, right)};
  }
  return sums;
}

template <class T>
__device__ __forceinline__ void multiply_floats(float (&sums)[4], const uint32_t (&a)[4],
                                                uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, __half>) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
          " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half == 0 ? b0 : b1));
    }
  } else {
    const float4 four = multiply_by_shuffles<T>({sums[0], sums[1], sums[2], sums[3]},
                                                {a[0], a[1], a[2], a[3]}, {b0, b1});
    sums[0] = four.x, sums[1] = four.y, sums[2] = four.z, sums[3] = four.w;
  }
}

#endif

#undef CONVPACK_SHORT_MMA
#undef CONVPACK_BY_SIGNS

// For __byte_perm, of two pairs of 16-bit integers.
constexpr int kLowBytes = 0x6420, kHighBytes = 0x7531;

// Tensor cores have no 16-bit integers, so this takes the four products of their bytes. One step's
// fit 32 bits.
template <bool Signed>
__device__ __forceinline__ void multiply_shorts(int64_t (&sums)[4], const uint32_t (&a)[4],
                                                uint32_t b0, uint32_t b1) {
  const uint32_t low[] = {__byte_perm(a[0], a[2], kLowBytes), __byte_perm(a[1], a[3], kLowBytes)};
  const uint32_t high[] = {__byte_perm(a[0], a[2], kHighBytes),
                           __byte_perm(a[1], a[3], kHighBytes)};
  int upper[4] = {}, lower[4] = {};
  multiply_sixteen_bytes<Signed, true>(upper, high, __byte_perm(b0, b1, kHighBytes));
#pragma unroll
  for (int& sum : upper) sum *= 256;
  multiply_sixteen_bytes<Signed, false>(upper, high, __byte_perm(b0, b1, kLowBytes));
  multiply_sixteen_bytes<false, true>(upper, low, __byte_perm(b0, b1, kHighBytes));
  multiply_sixteen_bytes<false, false>(lower, low, __byte_perm(b0, b1, kLowBytes));
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += int64_t{upper[i]} * 256 + lower[i];
}

template <class T>
__device__ __forceinline__ void multiply_add(SumOf<T> (&sums)[4], const uint32_t (&a)[4],
                                             uint32_t b0, uint32_t b1) {
  if constexpr (kIsByte<T>) {
    multiply_bytes<std::is_signed_v<T>, true>(sums, a, b0, b1);
  } else if constexpr (std::is_integral_v<T>) {
    multiply_shorts<std::is_signed_v<T>>(sums, a, b0, b1);
  } else {
    multiply_floats<T>(sums, a, b0, b1);
  }
}

}  // namespace convpack::cuda
