// From one pipeline stage to a warp's sums, a step of kStepBytes at a time. `pixels` and `filters`
// point at the warp's first rows.
#pragma once

#include "kernels/families/gemm_sm80/loaders.cuh"
#include "kernels/families/support/tensor_core.cuh"

namespace convpack::cuda {

template <class T, class Sums>
__device__ __forceinline__ void multiply_on_tensor_cores(Sums& sums, const char* pixels,
                                                         const char* filters, int step) {
  const int lane = threadIdx.x % 32;
  uint32_t a[Sums::kRowTiles][4];
#pragma unroll
  for (int i = 0; i < Sums::kRowTiles; ++i) {
    load_fragments(a[i], shared_address(pixels) +
                             swizzled(16 * i + lane % 16, step * kStepBytes + lane / 16 * 16));
  }
  multiply_step<T>(sums, a, [&](int filter, int half) {
    return shared_address(filters) + swizzled(filter, step * kStepBytes + 16 * half);
  });
}

template <class T, class Sums>
__device__ __forceinline__ void multiply_plainly(Sums& sums, const char* pixels,
                                                 const char* filters, int step) {
#pragma unroll 1
  for (int byte = step * kStepBytes; byte < (step + 1) * kStepBytes; byte += kVectorBytes) {
    const auto read = [&](const char* rows, int row) {
      return Run<T, kVectorWidth<T>>::load(reinterpret_cast<const T*>(rows + swizzled(row, byte)));
    };
#pragma unroll
    for (int i = 0; i < 2 * Sums::kRowTiles; ++i) {
      const auto a = read(pixels, Sums::row(i / 2, i % 2));
#pragma unroll
      for (int j = 0; j < 2 * Sums::kColumnTiles; ++j) {
        const auto b = read(filters, Sums::column(j / 2) + j % 2);
        T& sum = sums.tile[i / 2][j / 2][i % 2 * 2 + j % 2];
#pragma unroll
        for (int k = 0; k < kVectorWidth<T>; ++k) sum += a.element[k] * b.element[k];
      }
    }
  }
}

}  // namespace convpack::cuda
