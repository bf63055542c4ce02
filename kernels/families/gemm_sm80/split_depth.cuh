// A problem with few tiles and a long depth gives each tile to a cluster of blocks. They add their
// sums through each other's shared memory: no workspace, no atomics, and a fixed order.
#pragma once

#include <cooperative_groups.h>

#include "kernels/families/gemm_sm80/tiles.h"

namespace convpack::cuda {

// Leaves the totals of `rows` rows from `first_row` in this block's tile.
template <int Columns, int Threads, class Tile>
__device__ void gather_cluster_sums(const Tile& tile, int first_row, int rows) {
#if __CUDA_ARCH__ >= 900
  const auto cluster = cooperative_groups::this_cluster();
  cluster.sync();
  using Four = typename Tile::Four;
  constexpr int kLanes = Columns / 4;
  for (int item = threadIdx.x; item < rows * kLanes; item += Threads) {
    auto* own =
        reinterpret_cast<Four*>(tile.position(first_row + item / kLanes, item % kLanes * 4));
    Four parts[kMaxSplits];
#pragma unroll
    for (int rank = 0; rank < kMaxSplits; ++rank) {
      parts[rank] = rank < gridDim.y ? *cluster.map_shared_rank(own, rank) : Four{};
    }
    Four total{};
#pragma unroll
    for (const Four& part : parts) {
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    *own = total;
  }
  cluster.barrier_arrive();
#endif
}

// A block's shared memory must outlive the other blocks' reads.
__device__ inline void leave_cluster() {
#if __CUDA_ARCH__ >= 900
  cooperative_groups::this_cluster().barrier_wait();
#endif
}

}  // namespace convpack::cuda
