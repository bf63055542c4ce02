// A cluster of blocks takes one image. They divide its pixels, and then each layer's filters, and
// pass their results through each other's shared memory. Before sm_90 a cluster is one block.
#include <cooperative_groups.h>

#include "kernels/families/kernels.h"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/ptx.cuh"
#include "kernels/problem/convolution.h"

namespace convpack::cuda {
namespace {

constexpr int kMaxThreads = 1024, kWidth = 8, kInFlight = 4, kMaxCluster = 8;
static_assert(Excitation::kMaxChannels <= kMaxThreads / 2 * kWidth);

struct ExciteArguments {
  Excitation e;
  Divisor runs;
  int sharers;  // Threads that sum the same channels.
};

__device__ void synchronize_image() {
#if __CUDA_ARCH__ >= 900
  cooperative_groups::this_cluster().sync();
#else
  __syncthreads();
#endif
}

__device__ float* of_block(int rank, float* own) {
#if __CUDA_ARCH__ >= 900
  return cooperative_groups::this_cluster().map_shared_rank(own, rank);
#else
  return own;
#endif
}

// Leaves the sums of this block's pixels in the first row of `partial`.
template <class T>
__device__ void sum_pixels(const ExciteArguments& a, float* partial) {
  const Image& x = a.e.x;
  const auto [sharer, run] = a.runs.divide(threadIdx.x);
  const int pixels = x.h * x.w, step = a.sharers * gridDim.y;
  if (sharer < a.sharers) {
    const T* start = x.at<const T>({int(blockIdx.x), 0, 0}, run * kWidth);
    Run<float, kWidth> sums{};
    for (int first = blockIdx.y * a.sharers + sharer; first < pixels; first += kInFlight * step) {
      Run<T, kWidth> runs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int pixel = first + i * step;
        runs[i] =
            Run<T, kWidth>::load_or_zero(start + min(pixel, pixels - 1) * x.c, pixel < pixels);
      }
#pragma unroll
      for (int i = 0; i < kInFlight * kWidth; ++i)
        sums.element[i % kWidth] += runs[i / kWidth][i % kWidth];
    }
    sums.store(partial + threadIdx.x * kWidth);
  }
  // Eight rows become one in each round.
  for (int rows = a.sharers; rows > 1; rows = ceil_div(rows, 8)) {
    __syncthreads();
    const int left = ceil_div(rows, 8) * x.c;
    for (int i = threadIdx.x; i < left; i += blockDim.x) {
      float sum = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) sum += i + j * left < rows * x.c ? partial[i + j * left] : 0.f;
      partial[i] = sum;
    }
  }
}

// This block's share of a layer's filters.
struct Share {
  __device__ Share(int filters, int inputs) : all(filters), runs(ceil_div(inputs, kWidth)) {
    const int each = ceil_div<int>(filters, gridDim.y);
    first = min(filters, int(blockIdx.y) * each), end = min(filters, first + each);
  }

  __device__ void prefetch(const InnerLayer& layer) const {
    if (first == end) return;
    prefetch_range_to_l2(static_cast<const uint4*>(layer.weights) + first * runs,
                         (end - first) * runs * kVectorBytes);
    prefetch_to_l2(layer.table + first), prefetch_to_l2(layer.table + all + first);
  }

  int all, runs, first, end;
};

// Calls `take(filter, result)`. A few adjacent lanes share each filter.
template <class T, class Take>
__device__ void apply_layer(const InnerLayer& layer, Share share, const float* input,
                            const Take& take) {
  // As many as can be busy in one round, and at least enough to load a filter at once.
  int lane_bits = 0;
  const auto is_useful = [&](int lanes) {
    return kInFlight * lanes < share.runs ||
           (lanes < share.runs && 2 * lanes * (share.end - share.first) <= blockDim.x);
  };
  while (lane_bits < 5 && is_useful(1 << lane_bits)) ++lane_bits;
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  for (int first = share.first; first < share.end; first += blockDim.x >> lane_bits) {
    if (first + (threadIdx.x / 32 * 32 >> lane_bits) >= share.end) break;
    const int wanted = first + (threadIdx.x >> lane_bits), filter = min(wanted, share.end - 1);
    const T* weights = static_cast<const T*>(layer.weights) + filter * share.runs * kWidth;
    const float scale = layer.table[filter], bias = layer.table[share.all + filter];
    float sum[1] = {};
    for (int run = lane; run < share.runs && wanted == filter; run += kInFlight * lanes) {
      Run<T, kWidth> runs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        runs[i] = Run<T, kWidth>::load_or_zero(weights + (run + i * lanes) * kWidth,
                                               run + i * lanes < share.runs);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (run + i * lanes >= share.runs) continue;
        const auto x = Run<float, kWidth>::load(input + (run + i * lanes) * kWidth);
#pragma unroll
        for (int j = 0; j < kWidth; ++j) sum[0] += x[j] * runs[i][j];
      }
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      sum[0] += __shfl_xor_sync(~0u, sum[0], distance);
    sum[0] = sum[0] * scale + bias;
    layer.activation.apply(sum);
    if (lane == 0 && wanted == filter) take(filter, sum[0]);
  }
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1)
    excite_kernel(const __grid_constant__ ExciteArguments a) {
  extern __shared__ __align__(16) char shared[];
  const Excitation& e = a.e;
  float* partial = reinterpret_cast<float*>(shared);
  float *means = partial + blockDim.x * kWidth, *hidden = means + e.x.c;
  const Share squeezed(e.hidden, e.x.c), excited(e.x.c, e.hidden);
  if (blockIdx.x == 0 && threadIdx.x == 0) squeezed.prefetch(e.squeeze), excited.prefetch(e.excite);
  if (e.hidden + threadIdx.x < excited.runs * kWidth) hidden[e.hidden + threadIdx.x] = 0;
  wait_for_previous_kernel();

  sum_pixels<T>(a, partial);
  synchronize_image();
  for (int channel = threadIdx.x; channel < e.x.c; channel += blockDim.x) {
    float sum = 0;
#pragma unroll
    for (int rank = 0; rank < kMaxCluster; ++rank)
      sum += rank < gridDim.y ? *of_block(rank, partial + channel) : 0.f;
    means[channel] = sum / (e.x.h * e.x.w);
  }
  __syncthreads();
  apply_layer<T>(e.squeeze, squeezed, means, [&](int filter, float value) {
    for (int rank = 0; rank < gridDim.y; ++rank) *of_block(rank, hidden + filter) = value;
  });
  synchronize_image();
  apply_layer<T>(e.excite, excited, hidden, [&](int filter, float value) {
    *e.y.at<T>({int(blockIdx.x), 0, 0}, filter) = static_cast<T>(value);
  });
}

}  // namespace

void run(const Excitation& e, const Queue& queue) {
  int cluster = queue.device.is_hopper_or_later() ? kMaxCluster : 1;
  // Large clusters do not pack tightly.
  while (cluster > 1 && int64_t{e.x.n} * cluster > queue.device.multiprocessors - 4 * (cluster - 2))
    cluster /= 2;
  // A few images are a matter of latency, which more threads only add to.
  const int threads = cluster == kMaxCluster ? kMaxThreads / 2 : kMaxThreads;
  const int runs = e.x.c / kWidth;
  const int sharers = std::min(threads / runs, ceil_div(e.x.h * e.x.w, kInFlight * cluster));
  const int floats = threads * kWidth + e.x.c + round_up(e.hidden, kWidth);
  with_half_type(e.type, [&](auto element) {
    launch<excite_kernel<decltype(element)>>(
        {dim3(e.x.n, cluster), dim3(threads), floats * int{sizeof(float)}, cluster}, queue,
        ExciteArguments{e, Divisor(runs), sharers});
  });
}

}  // namespace convpack::cuda
