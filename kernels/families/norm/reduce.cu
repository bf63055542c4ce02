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

// Where the results are adjacent in x, as a channel's are across pixels, a thread takes a run.
template <class T>
__global__ void __launch_bounds__(kThreads) reduce_runs_kernel(const __grid_constant__ Reducing r) {
  constexpr int kWidth = kVectorWidth<T>, kInFlight = 8;
  __shared__ Run<float, kWidth> partial[kThreads];
  const int item = (blockIdx.x * blockDim.x + threadIdx.x) * kWidth, sharers = blockDim.y;
  const auto position = r.outer.at<kMaxRank>(min(item, r.outer.items - kWidth));
  const T* source = static_cast<const T*>(r.x.data) + position.along(r.x_strides);
  const bool adds = r.reducer != Reducer::kMax && r.reducer != Reducer::kMin;
  const float sign = r.reducer == Reducer::kMin ? -1 : 1;
  Run<float, kWidth> totals = Run<float, kWidth>::filled(adds ? 0 : -INFINITY);
  const auto include = [&](int i, float value) {
    totals.element[i] = adds ? totals[i] + value : larger(totals[i], value);
  };
  wait_for_previous_kernel();

  for (int first = threadIdx.y; first < r.columns; first += kInFlight * sharers) {
    Run<T, kWidth> runs[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j)
      runs[j] = Run<T, kWidth>::load(source + min(first + j * sharers, r.columns - 1) * r.x.step);
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (first + j * sharers >= r.columns) break;
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        include(i, runs[j][i] * (r.reducer == Reducer::kSumSquares ? runs[j][i] : sign));
    }
  }
  auto* own = partial + threadIdx.y * blockDim.x + threadIdx.x;
  for (int half = sharers / 2; half > 0; half /= 2) {
    if (threadIdx.y / half == 1) *own = totals;
    __syncthreads();
    if (threadIdx.y >= half) continue;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) include(i, own[half * blockDim.x][i]);
  }
  if (threadIdx.y > 0 || item >= r.outer.items) return;
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    r.write_result({totals[i], totals[i]}, position.along(r.y_strides) + i * r.y_strides[0]);
}

bool has_runs_of_results(const Reducing& r) {
  const int width = kVectorBytes / size_of(r.x.format.type);
  const auto keeps_runs = [&](int stride) { return stride % width == 0; };
  return !r.is_softmax() && !is_integer(r.x.format.type) && r.inner.rank == 1 &&
         r.x_strides[0] == 1 && keeps_runs(r.outer.sizes[0].value()) && keeps_runs(r.x.step) &&
         std::all_of(r.x_strides + 1, std::end(r.x_strides), keeps_runs) &&
         is_aligned(r.x.data, kVectorBytes);
}

template <class T>
void reduce_runs(const Reducing& r, const Queue& queue) {
  const int runs = r.outer.items / kVectorWidth<T>;
  // Blocks get narrower, down to a sector, until there are enough or a thread has little to do.
  int lanes = kThreads;
  while (lanes > 2 && runs / lanes < 4 * queue.device.multiprocessors &&
         4 * kThreads / lanes < r.columns) {
    lanes /= 2;
  }
  launch<reduce_runs_kernel<T>>({dim3(ceil_div(runs, lanes)), dim3(lanes, kThreads / lanes)}, queue,
                                r);
}

}  // namespace

void run(const Reducing& r, const Queue& queue) {
  if (has_runs_of_results(r)) {
    return with_float_type(r.x.format.type,
                           [&](auto element) { reduce_runs<decltype(element)>(r, queue); });
  }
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
