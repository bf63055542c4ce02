#include "kernels/families/kernels.h"
#include "kernels/families/support/launch.cuh"

namespace convpack::cuda {
namespace {

constexpr int kThreads = 256;

// Adjacent threads share a result if its elements are adjacent, or else take adjacent results.
struct ReduceArguments {
  Reducing r;
  bool sharers_adjacent;
};

__global__ void __launch_bounds__(kThreads)
    reduce_kernel(const __grid_constant__ ReduceArguments a) {
  __shared__ Reducing::Total totals[kThreads];
  const Reducing& r = a.r;
  const int sharer = a.sharers_adjacent ? threadIdx.x : threadIdx.y;
  const int sharers = a.sharers_adjacent ? blockDim.x : blockDim.y;
  const int item = a.sharers_adjacent ? blockIdx.x * blockDim.y + threadIdx.y
                                      : blockIdx.x * blockDim.x + threadIdx.x;
  const auto position = r.outer.at<kMaxRank>(min(item, r.outer.items - 1));
  const int start = position.along(r.x_strides), distance = a.sharers_adjacent ? 1 : blockDim.x;
  Reducing::Total* own = totals + threadIdx.y * blockDim.x + threadIdx.x;
  wait_for_previous_kernel();

  *own = r.gather(start, sharer, sharers);
  for (int half = sharers / 2; half > 0; half /= 2) {
    __syncthreads();
    if (sharer < half) *own = r.combined(*own, own[half * distance]);
  }
  __syncthreads();
  if (item < r.outer.items)
    r.write(own[-sharer * distance], start, position.along(r.y_strides), sharer, sharers);
}

}  // namespace

void run(const Reducing& r, const Queue& queue) {
  const bool adjacent = r.x.step == 1;
  // Sharing costs barriers, so it is for coalescing long rows, and for filling an idle GPU.
  const int64_t resident = int64_t{queue.device.multiprocessors} * 1024;
  int sharers = 1;
  while (sharers < (adjacent || r.outer.items < 8 ? kThreads : kThreads / 8) &&
         2 * sharers <= r.inner.items &&
         (int64_t{r.outer.items} * sharers < resident ||
          (adjacent && sharers < 32 && 4 * sharers <= r.inner.items))) {
    sharers *= 2;
  }
  const int results = kThreads / sharers;
  launch<reduce_kernel>({dim3(ceil_div(r.outer.items, results)),
                         adjacent ? dim3(sharers, results) : dim3(results, sharers)},
                        queue, ReduceArguments{r, adjacent});
}

}  // namespace convpack::cuda
