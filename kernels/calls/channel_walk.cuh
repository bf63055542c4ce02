// A pass over dense arrays in which each thread keeps to its channels, so that it holds their
// constants and their sums in registers. The arrays are [outer, channels, inner], in any layout.
//
// A `Worker<T, Width>` is made for each thread, from the problem and a Start. It `take`s runs of
// its kInputs arrays. If it kSums, it then has two `total`s for each element of a run.
#pragma once

#include "kernels/calls/array.h"
#include "kernels/calls/context.h"
#include "kernels/cuda/support/launch.cuh"

namespace convpack::calls {

struct Start {
  CONVPACK_PORTABLE int channel_of(int element) const { return channel + element * channel_step; }

  int channel, channel_step;  // A run lies across channels, or within one.
  int offset;                 // Of some run of this thread's.
};

struct Walk {
  static constexpr int kThreads = 256, kResidentBlocks = 2;

  CONVPACK_PORTABLE int offset(int item, int channel) const {
    const auto [outer, run] = runs.divide(item);
    return (outer * channels + channel) * inner + run * width;
  }

  const void* inputs[2];
  int channels, inner, width;
  Divisor runs;     // Along `inner`.
  int items;        // Of a channel.
  double* partial;  // [splits, 2, channels]
};

// Sums that are not yet added over the splits.
struct PartialSums {
  const double* data;
  int splits;
};

template <class Problem>
struct WalkArguments {
  Walk walk;
  Problem problem;
};

template <class Worker, int Width>
__device__ void leave_sums(const Walk& walk, const Worker& worker, int channel) {
  __shared__ double sums[2 * Width][Walk::kThreads];
  const int own = threadIdx.y * blockDim.x + threadIdx.x, kept = walk.inner == 1 ? 2 * Width : 2;
#pragma unroll
  for (int i = 0; i < 2 * Width; ++i) {
    const double total = worker.total(i % 2, i / 2);
    i < kept ? sums[i][own] = total : sums[i % 2][own] += total;
  }
  for (int half = 1 << (31 - __clz(blockDim.y - 1)); half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.y >= half || threadIdx.y + half >= blockDim.y) continue;
#pragma unroll
    for (int i = 0; i < 2 * Width; ++i) {
      if (i < kept) sums[i][own] += sums[i][own + half * blockDim.x];
    }
  }
  __syncthreads();
  if (threadIdx.y < kept && channel < walk.channels) {
    walk.partial[(2 * blockIdx.y + threadIdx.y % 2) * walk.channels + channel + threadIdx.y / 2] =
        sums[threadIdx.y][threadIdx.x];
  }
}

// A pass that writes goes backwards, and so starts on what the pass before it left in L2.
template <class Worker, class T, int Width, class Problem>
__global__ void __launch_bounds__(Walk::kThreads, Walk::kResidentBlocks)
    walk_kernel(const __grid_constant__ WalkArguments<Problem> a) {
  constexpr int kInFlight = 8 / Worker::kInputs;
  const Walk& walk = a.walk;
  const int step = walk.inner == 1,
            channel = (blockIdx.x * blockDim.x + threadIdx.x) * (step ? Width : 1);
  const int own = min(channel, walk.channels - (step ? Width : 1)),
            items = channel == own ? walk.items : 0;
  const int stride = gridDim.y * blockDim.y;
  const auto offset_of = [&](int item) {
    item = min(item, walk.items - 1);
    return walk.offset(Worker::kSums ? item : walk.items - 1 - item, own);
  };
  int item = blockIdx.y * blockDim.y + threadIdx.y;
  cuda::wait_for_previous_kernel();
  Worker worker(a.problem, {own, step, offset_of(item)});
  for (; item < items; item += kInFlight * stride) {
    Run<T, Width> runs[kInFlight][Worker::kInputs];
    int offsets[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      offsets[i] = offset_of(item + i * stride);
#pragma unroll
      for (int j = 0; j < Worker::kInputs; ++j)
        runs[i][j] = Run<T, Width>::load_or_zero(static_cast<const T*>(walk.inputs[j]) + offsets[i],
                                                 item + i * stride < items);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (item + i * stride < items) worker.take(runs[i], offsets[i]);
    }
  }
  if constexpr (Worker::kSums) leave_sums<Worker, Width>(walk, worker, channel);
}

// In short stretches, as the GPU's threads take them, so that sums in fp32 lose as little.
template <class Worker, class T, class Problem>
void walk_on_cpu(const Walk& walk, const Problem& problem) {
  constexpr int kStretch = 64;
  if (Worker::kSums) std::fill_n(walk.partial, 2 * walk.channels, 0.0);
  for (int channel = 0; channel < walk.channels; ++channel) {
    for (int first = 0; first < walk.items; first += kStretch) {
      Worker worker(problem, {channel, 0, walk.offset(first, channel)});
      for (int item = first; item < std::min(first + kStretch, walk.items); ++item) {
        const int offset = walk.offset(item, channel);
        Run<T, 1> runs[Worker::kInputs];
        for (int j = 0; j < Worker::kInputs; ++j)
          runs[j].element[0] = static_cast<const T*>(walk.inputs[j])[offset];
        worker.take(runs, offset);
      }
      if constexpr (Worker::kSums) {
        for (int which = 0; which < 2; ++which)
          walk.partial[which * walk.channels + channel] += worker.total(which, 0);
      }
    }
  }
}

// `arrays` are the inputs, and then any output, all in the layout of `shape`, which is not empty.
template <template <class, int> class Worker, class T, int Width = kVectorWidth<T>, class Problem>
PartialSums walk_channels(Context& context, const Volume& shape,
                          std::initializer_list<const void*> arrays, const Problem& problem) {
  const int inner = shape.c > 1 ? shape.stride_c : shape.voxels(),
            along = inner == 1 ? shape.c : inner;
  if constexpr (Width > 1) {
    const auto is_suited = [](const void* data) { return is_aligned(data, Width * sizeof(T)); };
    if (!context.queue || along % Width != 0 ||
        !std::all_of(arrays.begin(), arrays.end(), is_suited))
      return walk_channels<Worker, T, (Width > 4 ? 4 : 1)>(context, shape, arrays, problem);
  }
  const int runs = inner == 1 ? 1 : inner / Width, across = inner == 1 ? shape.c / Width : shape.c;
  Walk walk{{arrays.begin()[0], arrays.begin()[arrays.size() > 1]},
            shape.c,
            inner,
            Width,
            Divisor(runs),
            shape.voxels() / inner * runs};
  const int blocks =
      inner == 1 ? ceil_div(across, std::min<int>(16, 128 / (Width * sizeof(T)))) : across;
  const dim3 threads(ceil_div(across, blocks), Walk::kThreads / ceil_div(across, blocks));
  const int room =
      context.queue ? Walk::kResidentBlocks * context.queue->device.multiprocessors : 0;
  const int splits = std::clamp<int>(room / blocks, 1, ceil_div<int>(walk.items, 4 * threads.y));
  if (Worker<T, Width>::kSums)
    walk.partial = static_cast<double*>(context.take(sizeof(double) * 2 * splits * shape.c));
  if (context.queue) {
    cuda::launch<walk_kernel<Worker<T, Width>, T, Width, Problem>>(
        {dim3(blocks, splits), threads}, *context.queue, WalkArguments<Problem>{walk, problem});
  } else if constexpr (Width == 1) {
    walk_on_cpu<Worker<T, 1>, T>(walk, problem);
  }
  return {walk.partial, splits};
}

}  // namespace convpack::calls
