// Adds the sums of a Walk's threads, in a fixed order.
#pragma once

#include "kernels/direct/walk.h"
#include "kernels/families/gemm_sm90/ptx.cuh"
#include "kernels/families/support/sizes.h"

namespace convpack::direct {

CONVPACK_PORTABLE void add_to(double2& sums, double2 more) { sums.x += more.x, sums.y += more.y; }

__device__ inline int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

// Over the lanes that are `step` apart, which is a power of two.
__device__ inline double2 add_in_warp(double2 sums, int step = 1) {
  for (int lanes = 16; lanes >= step; lanes /= 2)
    add_to(sums, {__shfl_xor_sync(~0u, sums.x, lanes), __shfl_xor_sync(~0u, sums.y, lanes)});
  return sums;
}

// Gives the sums of the block's nth channel to its nth thread. Its x is a power of two.
template <int Channels, class Worker>
__device__ double2 add_in_block(const Worker& worker) {
  __shared__ double2 of_threads[Channels][Walk::kThreads + 1];
  const int own = thread_in_block(), channels = Channels * blockDim.x;
  const auto place = [&](int warp, int channel) {
    return of_threads[channel % Channels] + 32 * warp + channel / Channels;
  };
  if constexpr (Channels == 1) {
    of_threads[0][own] = add_in_warp(worker.totals(0), blockDim.x);
  } else {
    // Shuffles would add every channel in every lane. Here a lane adds only its own.
#pragma unroll
    for (int i = 0; i < Channels; ++i) of_threads[i][own] = worker.totals(i);
    __syncwarp();
    for (int channel = own % 32; channel < channels; channel += 32) {
      double2 sums{}, *column = place(own / 32, channel);
#pragma unroll 4
      for (int lane = 0; lane < 32; lane += blockDim.x) add_to(sums, column[lane]);
      *column = sums;
    }
  }
  __syncthreads();
  double2 sums{};
  if (own < channels) {
#pragma unroll
    for (int warp = 0; warp < Walk::kThreads / 32; ++warp) add_to(sums, *place(warp, own));
  }
  return sums;
}

__device__ inline cuda::Barrier cluster_delivery() {
  __shared__ uint64_t barrier;
  return {cuda::shared_address(&barrier)};
}

// All threads call it, before any calls add_in_cluster.
__device__ inline void prepare_cluster(int channels) {
#if __CUDA_ARCH__ >= 900
  if (gridDim.y == 1) return;
  if (thread_in_block() == 0) {
    cluster_delivery().initialize(1);
    cluster_delivery().arrive_expecting(gridDim.y * channels * sizeof(double2));
    cuda::publish_barriers();
  }
  __syncthreads();
  cuda::synchronize_cluster();
#endif
}

// Over the grid's y, which is one cluster, for the threads that have a channel. Each block sends
// its sums to all, and so all get the same bits.
__device__ inline double2 add_in_cluster(double2 sums) {
#if __CUDA_ARCH__ >= 900
  if (gridDim.y == 1) return sums;
  __shared__ double2 inbox[cuda::kMaxSplits][Walk::kMostChannels];
  const int own = thread_in_block();
  const int words[] = {__double2loint(sums.x), __double2hiint(sums.x), __double2loint(sums.y),
                       __double2hiint(sums.y)};
  for (int rank = 0; rank < gridDim.y; ++rank) {
    cuda::send_four(cuda::in_block(rank, cuda::shared_address(&inbox[blockIdx.y][own])), words,
                    cuda::in_block(rank, cluster_delivery().address));
  }
  cluster_delivery().wait(0);
  sums = {};
  for (int rank = 0; rank < gridDim.y; ++rank) add_to(sums, inbox[rank][own]);
#endif
  return sums;
}

}  // namespace convpack::direct
