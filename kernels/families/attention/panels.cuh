// Matrices in shared memory, as panels of 64 rows by 128 swizzled bytes, side by side. Four warps
// multiply a panel's rows. Each has 16, and holds its sums as WarpSums does, in one flat array.
#pragma once

#include "kernels/families/support/pairs.cuh"
#include "kernels/problem/attention.h"

namespace convpack::cuda {

constexpr int kPanelRows = 64, kPanelWidth = 128, kPanelBytes = kPanelRows * kPanelWidth;

CONVPACK_PORTABLE constexpr int panels_for(int bytes) {
  return (bytes + kPanelWidth - 1) / kPanelWidth;
}

__device__ __forceinline__ int panel_place(int row, int byte) {
  return byte / kPanelWidth * kPanelBytes + row * kPanelWidth + (byte % kPanelWidth ^ row % 8 * 16);
}

// A warp's sums go through its own rows of a panel, so that it stores whole lines. `rows` and
// `columns` of them exist, and it writes those up to a multiple of 8.
template <class T, int Count>
__device__ __forceinline__ void store_sums(const float (&sums)[Count], T* first, int row_stride,
                                           int rows, int columns, char* panel) {
  constexpr int kPanelValues = kPanelWidth / sizeof(T) / 2;
  constexpr int kValues = Count < kPanelValues ? Count : kPanelValues;
  constexpr int kRuns = 2 * kValues * sizeof(T) / 16;
  const int lane = threadIdx.x % 32;
  char* own = panel + threadIdx.x / 32 % 4 * 16 * kPanelWidth;
#pragma unroll
  for (int start = 0; start < Count; start += kValues) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      char* place = own + panel_place(lane / 4 + i % 4 * 4, (i / 4 * 8 + lane % 4 * 2) * sizeof(T));
      if constexpr (sizeof(T) == 4) {
        *reinterpret_cast<float2*>(place) = {sums[start + i], sums[start + i + 1]};
      } else {
        *reinterpret_cast<uint32_t*>(place) = narrowed<T>(sums[start + i], sums[start + i + 1]);
      }
    }
    __syncwarp();
    const int column = 2 * start + lane % kRuns * (16 / sizeof(T));
#pragma unroll
    for (int pass = 0; pass < kRuns / 2; ++pass) {
      const int row = pass * (32 / kRuns) + lane / kRuns;
      if (row >= rows || column >= round_up(columns, 8)) continue;
      *reinterpret_cast<uint4*>(first + int64_t{row} * row_stride + column) =
          *reinterpret_cast<const uint4*>(own + panel_place(row, lane % kRuns * 16));
    }
  }
}

template <class T, int Count>
__device__ __forceinline__ void store_product(float (&sums)[Count], const Multiplication& m,
                                              Stack::Position position, int row, int column,
                                              char* panel) {
#pragma unroll
  for (float& sum : sums) sum *= m.scale;
  const auto store = [&](auto element) {
    store_sums(sums, position.row<decltype(element)>(m.y, row) + column, m.y.row_stride,
               m.rows - row, m.columns - column, panel);
  };
  sizeof(T) == 4 || m.y_type == DataType::kFloat32 ? store(float{}) : store(T{});
}

// Sixteen columns of 16-bit sums, as the left operand of another product.
template <class T>
__device__ __forceinline__ void as_operand(uint32_t (&fragments)[4], const float* sums) {
#pragma unroll
  for (int i = 0; i < 4; ++i) fragments[i] = narrowed<T>(sums[2 * i], sums[2 * i + 1]);
}

}  // namespace convpack::cuda
