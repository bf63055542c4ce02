// Of every 32 columns of a product, a lane gets four scattered pairs. Handing the filters to the
// tensor cores in another order makes those eight adjacent channels, which it can store at once.
#pragma once

#include "kernels/families/support/tensor_core.cuh"

namespace convpack::cuda {

__device__ __forceinline__ int filter_of_column(int column) {
  return column / 32 * 32 + column % 8 / 2 * 8 + column % 32 / 8 * 2 + column % 2;
}

// Within each 32.
__device__ __forceinline__ int first_filter_of_lane() { return threadIdx.x % 4 * 8; }

// This lane's eight channels of the `group`th 32, for each of its rows from the top.
template <class Sum, int Count, class Sums>
__device__ __forceinline__ void gather_runs(Sum (&values)[Count], const Sums& sums, int group = 0) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    values[i] = sums.tile[i / 16][4 * group + i % 8 / 2][i / 8 % 2 * 2 + i % 2];
  }
}

}  // namespace convpack::cuda
