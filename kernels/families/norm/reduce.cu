#include "kernels/families/kernels.h"
#include "kernels/families/norm/short_softmax.h"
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

// Where the results are adjacent in x, as a channel's are across pixels, a thread takes a run of
// them. The threads of a column of the block share its elements.
template <class T>
class RunOfResults {
 public:
  static constexpr int kWidth = kVectorWidth<T>;
  using Floats = Run<float, kWidth>;

  __device__ explicit RunOfResults(const Reducing& r) : r_(r) {
    const int item = (blockIdx.x * blockDim.x + threadIdx.x) * kWidth;
    const auto position = r.outer.at<kMaxRank>(min(item, r.outer.items - kWidth));
    source_ = static_cast<const T*>(r.x.data) + position.along(r.x_strides);
    y_start = position.along(r.y_strides), exists = item < r.outer.items;
  }

  // Calls `use(index, run)` for this thread's share.
  template <class Use>
  __device__ void for_each(const Use& use) const {
    constexpr int kInFlight = 8;
    const int sharers = blockDim.y;
    for (int first = threadIdx.y; first < r_.columns; first += kInFlight * sharers) {
      Run<T, kWidth> runs[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j)
        runs[j] =
            Run<T, kWidth>::load(source_ + min(first + j * sharers, r_.columns - 1) * r_.x.step);
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (first + j * sharers >= r_.columns) break;
        use(first + j * sharers, runs[j]);
      }
    }
  }

  // The sum or the largest of `term(i, element)`. The whole block calls it, and gets it.
  template <class Term>
  __device__ Floats total(bool adds, Floats* partial, const Term& term) const {
    Floats totals = Floats::filled(adds ? 0 : -INFINITY);
    const auto include = [&](int i, float value) {
      totals.element[i] = adds ? totals[i] + value : larger(totals[i], value);
    };
    for_each([&](int, const Run<T, kWidth>& run) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) include(i, term(i, run[i]));
    });
    if (blockDim.y == 1) return totals;
    Floats* own = partial + threadIdx.y * blockDim.x + threadIdx.x;
    for (int half = blockDim.y / 2; half > 0; half /= 2) {
      if (threadIdx.y / half == 1) *own = totals;
      __syncthreads();
      if (threadIdx.y >= half) continue;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) include(i, own[half * blockDim.x][i]);
    }
    if (threadIdx.y == 0) *own = totals;
    __syncthreads();
    return partial[threadIdx.x];
  }

  int y_start;
  bool exists;

 private:
  const Reducing& r_;
  const T* source_;
};

template <class T>
__global__ void __launch_bounds__(kThreads) reduce_runs_kernel(const __grid_constant__ Reducing r) {
  __shared__ typename RunOfResults<T>::Floats partial[kThreads];
  const RunOfResults<T> results(r);
  const bool adds = r.reducer != Reducer::kMax && r.reducer != Reducer::kMin;
  const float sign = r.reducer == Reducer::kMin ? -1 : 1;
  wait_for_previous_kernel();
  const auto totals = results.total(adds, partial, [&](int, float x) {
    return x * (r.reducer == Reducer::kSumSquares ? x : sign);
  });
  if (threadIdx.y > 0 || !results.exists) return;
#pragma unroll
  for (int i = 0; i < kVectorWidth<T>; ++i)
    r.write_result({totals[i], totals[i]}, results.y_start + i * r.y_strides[0]);
}

template <class T, bool WritesRuns>
__global__ void __launch_bounds__(kThreads)
    softmax_runs_kernel(const __grid_constant__ Reducing r) {
  using Floats = typename RunOfResults<T>::Floats;
  constexpr int kWidth = kVectorWidth<T>;
  __shared__ Floats partial[2][kThreads];
  const RunOfResults<T> results(r);
  wait_for_previous_kernel();
  const Floats tops = results.total(false, partial[0], [](int, float x) { return x; });
  Floats shares =
      results.total(true, partial[1], [&](int i, float x) { return expf(x - tops[i]); });
  if (!results.exists) return;
#pragma unroll
  for (float& share : shares.element) share = 1 / share;
  results.for_each([&](int index, const Run<T, kWidth>& run) {
    float values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = expf(run[i] - tops[i]) * shares[i];
    const auto weights = Run<T, kWidth>::rounded(values);
    T* target = static_cast<T*>(r.y.data) + results.y_start + index * r.y.step;
    WritesRuns ? weights.store(target)
               : StridedAccess<kWidth>{kWidth}.store(target, r.y_strides[0], weights);
  });
}

// `strides` are the tensor's along the results.
bool has_runs(const Reducing& r, const Strided& tensor, const int (&strides)[kMaxRank + 1]) {
  const int width = kVectorBytes / size_of(tensor.format.type);
  const auto keeps_runs = [&](int stride) { return stride % width == 0; };
  return strides[0] == 1 && keeps_runs(r.outer.sizes[0].value()) && keeps_runs(tensor.step) &&
         std::all_of(strides + 1, std::end(strides), keeps_runs) &&
         is_aligned(tensor.data, kVectorBytes);
}

bool has_runs_of_results(const Reducing& r) {
  return !is_integer(r.x.format.type) && r.inner.rank == 1 && has_runs(r, r.x, r.x_strides) &&
         (!r.is_softmax() ||
          (r.reducer == Reducer::kSoftmax && r.y.format.type == r.x.format.type));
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
  const LaunchShape shape{dim3(ceil_div(runs, lanes)), dim3(lanes, kThreads / lanes)};
  if (!r.is_softmax()) return launch<reduce_runs_kernel<T>>(shape, queue, r);
  has_runs(r, r.y, r.y_strides) ? launch<softmax_runs_kernel<T, true>>(shape, queue, r)
                                : launch<softmax_runs_kernel<T, false>>(shape, queue, r);
}

}  // namespace

void run(const Reducing& r, const Queue& queue) {
  if (launch_short_softmax(r, queue)) return;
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
