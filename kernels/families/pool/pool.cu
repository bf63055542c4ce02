#include "kernels/families/kernels.h"
#include "kernels/families/pool/packed.h"
#include "kernels/families/support/for_each_output.cuh"

namespace convpack::cuda {
namespace {

constexpr int kMaxThreads = 1024;

struct WholeImagePool {
  Pooling pool;
  Divisor columns, channel_blocks;
};

// A block reduces blockDim.x runs of channels of one image; its blockDim.y rows share the pixels.
template <class T, int Width>
__global__ void __launch_bounds__(kMaxThreads)
    whole_image_pool_kernel(const __grid_constant__ WholeImagePool a) {
  extern __shared__ __align__(16) char shared[];
  auto* partial =
      reinterpret_cast<Run<float, Width>*>(shared) + threadIdx.y * blockDim.x + threadIdx.x;
  const Image& x = a.pool.x;
  const auto [n, channel_block] = a.channel_blocks.divide(blockIdx.x);
  const int channel = (channel_block * blockDim.x + threadIdx.x) * Width, pixels = x.h * x.w;
  const int sharers = blockDim.y;
  PoolTotal<Width> total(a.pool.reduction);
  wait_for_previous_kernel();

  constexpr int kInFlight = 4;
  for (int first = threadIdx.y; channel < x.c && first < pixels; first += kInFlight * sharers) {
    Run<T, Width> runs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto [h, w] = a.columns.divide(min(first + i * sharers, pixels - 1));
      runs[i] = Run<T, Width>::load(x.at<const T>({n, h, w}, channel));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * sharers < pixels) total.include(runs[i]);
    }
  }

  for (int half = sharers / 2; half > 0; half /= 2) {
    if (threadIdx.y / half == 1) *partial = Run<float, Width>::rounded(total.value);
    __syncthreads();
    if (threadIdx.y < half) total.include(partial[half * blockDim.x]);
  }
  if (threadIdx.y == 0 && channel < x.c) total.store(a.pool.y.at<T>({n, 0, 0}, channel), pixels);
}

template <class T, int Width>
void pool_whole_images(const Pooling& pooling, const Queue& queue) {
  const Image& x = pooling.x;
  const int runs = x.c / Width;
  // As wide as coalescing likes, but narrow enough to give every multiprocessor a block.
  int lanes = x.stride_c == 1 ? 128 / sizeof(Run<T, Width>) : 1;
  while (lanes > 2 && x.n * ceil_div(runs, lanes) < queue.device.multiprocessors) lanes /= 2;
  const int channel_blocks = ceil_div(runs, lanes), blocks = x.n * channel_blocks;
  const int most_threads = blocks > 2 * queue.device.multiprocessors ? 256 : kMaxThreads;
  int sharers = 1;
  while (lanes * sharers < most_threads && 4 * sharers < x.h * x.w) sharers *= 2;
  launch<whole_image_pool_kernel<T, Width>>(
      {dim3(blocks), dim3(lanes, sharers), lanes * sharers * int{sizeof(Run<float, Width>)}}, queue,
      WholeImagePool{pooling, Divisor(x.w), Divisor(channel_blocks)});
}

bool covers_exactly(const WindowAxis& axis, int size) {
  return axis.size == size && axis.dilation == 1 && axis.pad_before == 0 && axis.pad_after == 0;
}

bool covers_images(const Pooling& pooling) {
  return covers_exactly(pooling.window.h, pooling.x.h) &&
         covers_exactly(pooling.window.w, pooling.x.w);
}

template <class T, int Width>
void pool_runs(const Pooling& pooling, const Queue& queue) {
  covers_images(pooling)
      ? pool_whole_images<T, Width>(pooling, queue)
      : for_each_output(pooling.y, Width, PooledOutput<T, Width>{pooling}, queue);
}

}  // namespace

void run(const Pooling& pooling, const Queue& queue) {
  if (!covers_images(pooling) && launch_packed_pool(pooling, queue)) return;
  with_element_type(pooling.type, [&](auto element) {
    using T = decltype(element);
    pooling.allows_vectors() ? pool_runs<T, kRunWidth<T>>(pooling, queue)
                             : pool_runs<T, 1>(pooling, queue);
  });
}

}  // namespace convpack::cuda
