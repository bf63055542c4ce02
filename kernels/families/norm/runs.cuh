// What the norms of rows and of images share.
#pragma once

#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/pairs.cuh"
#include "kernels/families/support/sweep.h"
#include "kernels/problem/standardization.h"

namespace convpack::cuda {

constexpr int kWidth = Standardization::kWidth;

// Of several runs of x. All loads start before the first is needed.
template <int Runs, class Offset>
__device__ __forceinline__ void load_runs(float (&values)[Runs][kWidth], DataType type,
                                          const void* x, const Offset& offset_of) {
  if (type == DataType::kFloat32) {
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      const auto own = Run<float, kWidth>::load(static_cast<const float*>(x) + offset_of(run));
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[run][i] = own[i];
    }
    return;
  }
  uint4 bits[Runs];
#pragma unroll
  for (int run = 0; run < Runs; ++run)
    bits[run] = *reinterpret_cast<const uint4*>(static_cast<const __half*>(x) + offset_of(run));
  const auto widen = [&](auto element) {
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      const uint32_t words[] = {bits[run].x, bits[run].y, bits[run].z, bits[run].w};
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const float2 pair = widened<decltype(element)>(words[i]);
        values[run][2 * i] = pair.x, values[run][2 * i + 1] = pair.y;
      }
    }
  };
  type == DataType::kFloat16 ? widen(__half{}) : widen(__nv_bfloat16{});
}

__device__ __forceinline__ float sum_over_lanes(float value, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

void normalize_images(const Standardization& s, const Queue& queue);

}  // namespace convpack::cuda
