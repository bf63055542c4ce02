// A warp's tile of sums, and the products that add one step of depth to it.
#pragma once

#include "kernels/families/support/mma.cuh"
#include "kernels/families/support/ptx.cuh"
#include "kernels/families/support/sizes.h"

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
