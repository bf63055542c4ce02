// One 16x8 product over 32 bytes of depth. Counted in bytes, all types share their layouts.
#pragma once

#include <type_traits>

#include "kernels/families/support/ptx.cuh"
#include "kernels/families/support/sizes.h"
#include "kernels/problem/portable.h"

namespace convpack::cuda {

// A warp's sums, in tiles of 16x8. In each, a lane holds two adjacent columns of two rows.
template <int Rows, int Columns, class Sum = float>
struct WarpSums {
  static constexpr int kRowTiles = Rows / 16, kColumnTiles = Columns / 8;

  static __device__ int row(int tile, int half) {
    return 16 * tile + 8 * half + threadIdx.x % 32 / 4;
  }
  static __device__ int column(int tile) { return 8 * tile + 2 * (threadIdx.x % 4); }

  Sum tile[kRowTiles][kColumnTiles][4] = {};
};

// The tensor cores would cut the low bits of an fp32 operand off, which biases every sum.
template <class T>
__device__ __forceinline__ void round_operands(uint32_t (&fragments)[4]) {
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (uint32_t& bits : fragments) {
#if __CUDA_ARCH__ >= 900
      asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
    }
  }
}

#define CONVPACK_MMA(shape, types, sum)                                  \
  asm("mma.sync.aligned." shape ".row.col." types                        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

#define CONVPACK_SHORT_MMA(types)                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.s32." types               \
      ".s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"   \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(b))

template <bool SignedA, bool SignedB>
__device__ __forceinline__ void multiply_sixteen_bytes(int (&sums)[4], const uint32_t (&a)[2],
                                                       uint32_t b) {
  if constexpr (SignedA && SignedB) CONVPACK_SHORT_MMA("s8.s8");
  if constexpr (SignedA && !SignedB) CONVPACK_SHORT_MMA("s8.u8");
  if constexpr (!SignedA && SignedB) CONVPACK_SHORT_MMA("u8.s8");
  if constexpr (!SignedA && !SignedB) CONVPACK_SHORT_MMA("u8.u8");
}

#undef CONVPACK_SHORT_MMA

// Tensor cores have no 16-bit integers, so this takes the four products of their bytes. One step's
// fit 32 bits.
template <bool Signed>
__device__ __forceinline__ void multiply_shorts(int64_t (&sums)[4], const uint32_t (&a)[4],
                                                uint32_t b0, uint32_t b1) {
  constexpr int kLow = 0x6420, kHigh = 0x7531;
  const uint32_t low[] = {__byte_perm(a[0], a[2], kLow), __byte_perm(a[1], a[3], kLow)};
  const uint32_t high[] = {__byte_perm(a[0], a[2], kHigh), __byte_perm(a[1], a[3], kHigh)};
  int upper[4] = {}, lower[4] = {};
  multiply_sixteen_bytes<Signed, true>(upper, high, __byte_perm(b0, b1, kHigh));
#pragma unroll
  for (int& sum : upper) sum *= 256;
  multiply_sixteen_bytes<Signed, false>(upper, high, __byte_perm(b0, b1, kLow));
  multiply_sixteen_bytes<false, true>(upper, low, __byte_perm(b0, b1, kHigh));
  multiply_sixteen_bytes<false, false>(lower, low, __byte_perm(b0, b1, kLow));
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += int64_t{upper[i]} * 256 + lower[i];
}

template <class T>
__device__ __forceinline__ void multiply_add(SumOf<T> (&sums)[4], const uint32_t (&a)[4],
                                             uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, __half>) {
    CONVPACK_MMA("m16n8k16", "f32.f16.f16.f32", "+f");
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    CONVPACK_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
  } else if constexpr (std::is_same_v<T, int8_t>) {
    CONVPACK_MMA("m16n8k32", "s32.s8.s8.s32", "+r");
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    CONVPACK_MMA("m16n8k32", "s32.u8.s8.s32", "+r");
  } else if constexpr (std::is_integral_v<T>) {
    multiply_shorts<std::is_signed_v<T>>(sums, a, b0, b1);
  } else {
    CONVPACK_MMA("m16n8k8", "f32.tf32.tf32.f32", "+f");
  }
}

#undef CONVPACK_MMA

// Adds to the column tiles `j` and `j + 1`, whose filters' fragments `b` holds.
template <class T, class Sums>
__device__ __forceinline__ void multiply_by_sixteen(Sums& sums, int j,
                                                    const uint32_t (&a)[Sums::kRowTiles][4],
                                                    uint32_t (&b)[4]) {
  round_operands<T>(b);
#pragma unroll
  for (int i = 0; i < Sums::kRowTiles; ++i) {
    multiply_add<T>(sums.tile[i][j], a[i], b[0], b[1]);
    multiply_add<T>(sums.tile[i][j + 1], a[i], b[2], b[3]);
  }
}

// Adds one step of depth to a warp's sums. `a` holds the pixels' fragments, and
// `filter_address(filter, half)` gives the shared address of 16 bytes of this step of a filter.
template <class T, class Sums, class Address>
__device__ __forceinline__ void multiply_step(Sums& sums, uint32_t (&a)[Sums::kRowTiles][4],
                                              Address filter_address) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < Sums::kRowTiles; ++i) round_operands<T>(a[i]);
#pragma unroll
  for (int j = 0; j < Sums::kColumnTiles; j += 2) {
    uint32_t b[4];
    load_fragments(b, filter_address(8 * j + lane / 16 * 8 + lane % 8, lane / 8 % 2));
    multiply_by_sixteen<T>(sums, j, a, b);
  }
}

}  // namespace convpack::cuda
