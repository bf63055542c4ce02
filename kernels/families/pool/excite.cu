// A cluster of blocks takes one image. They divide its pixels, and then each layer's filters, and
// pass their results through each other's shared memory. Before sm_90 a cluster is one block.
#include <cooperative_groups.h>

#include "kernels/families/kernels.h"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/ptx.cuh"
#include "kernels/families/support/sizes.h"
#include "kernels/problem/convolution.h"

namespace convpack::cuda {
namespace {

constexpr int kMaxThreads = 1024, kWidth = 8, kInFlight = 4;
constexpr int kPixelBytesInFlight = 128;  // Of a thread.
static_assert(Excitation::kMaxChannels <= kMaxThreads / 2 * kWidth);

struct ExciteArguments {
  Excitation e;
  Divisor runs;
  int sharers;    // Threads that sum the same channels.
  int staged_at;  // Of a block's weights in shared memory, or 0 if it has no room for them.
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
  constexpr int kPixels = kPixelBytesInFlight / sizeof(Run<T, kWidth>);
  const Image& x = a.e.x;
  const auto [sharer, run] = a.runs.divide(threadIdx.x);
  const int pixels = x.h * x.w, step = a.sharers * gridDim.y;
  if (sharer < a.sharers) {
    const T* start = x.at<const T>({int(blockIdx.x), 0, 0}, run * kWidth);
    Run<float, kWidth> sums{};
    for (int first = blockIdx.y * a.sharers + sharer; first < pixels; first += kPixels * step) {
      Run<T, kWidth> runs[kPixels];
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        const int pixel = first + i * step;
        runs[i] =
            Run<T, kWidth>::load_or_zero(start + min(pixel, pixels - 1) * x.c, pixel < pixels);
      }
#pragma unroll
      for (int i = 0; i < kPixels * kWidth; ++i)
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
template <class T>
struct Share {
  // When they are staged.
  static int bytes(int filters, int inputs, int blocks) {
    return round_up<int>(
        ceil_div(filters, blocks) * (round_up(inputs, kWidth) * sizeof(T) + 2 * sizeof(float)),
        kVectorBytes);
  }

  __device__ Share(const InnerLayer& layer, int filters, int inputs)
      : runs(ceil_div(inputs, kWidth)) {
    const int each = ceil_div<int>(filters, gridDim.y);
    first = min(filters, int(blockIdx.y) * each), count = min(filters - first, each);
    weights = static_cast<const T*>(layer.weights) + first * runs * kWidth;
    scales = layer.table + first, biases = scales + filters;
  }

  __device__ int weight_bytes() const { return count * runs * kWidth * sizeof(T); }

  __device__ void prefetch() const {
    if (count == 0) return;
    prefetch_range_to_l2(weights, weight_bytes());
    prefetch_to_l2(scales), prefetch_to_l2(biases);
  }

  // Starts to copy them, and gives where they end.
  __device__ char* stage(char* target) {
    for (int byte = threadIdx.x * kVectorBytes; byte < weight_bytes();
         byte += blockDim.x * kVectorBytes) {
      copy_global_to_shared<kVectorBytes>(shared_address(target + byte), weights + byte / sizeof(T),
                                          true);
    }
    float* table = reinterpret_cast<float*>(target + weight_bytes());
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      copy_global_to_shared<4>(shared_address(table + i), scales + i, true);
      copy_global_to_shared<4>(shared_address(table + count + i), biases + i, true);
    }
    commit_copies();
    weights = reinterpret_cast<T*>(target), scales = table, biases = table + count;
    return reinterpret_cast<char*>(table + round_up(2 * count, 4));
  }

  int runs, first, count;
  const T* weights;
  const float *scales, *biases;
};

// Calls `take(filter, result)`. A few adjacent lanes share each filter.
template <class T, class Take>
__device__ void apply_layer(const InnerLayer& layer, const Share<T>& share, const float* input,
                            const Take& take) {
  constexpr int kRuns = kInFlight * 2 / sizeof(T);
  // As many as can be busy in one round, and at least enough to load a filter at once.
  int lane_bits = 0;
  const auto is_useful = [&](int lanes) {
    return kRuns * lanes < share.runs ||
           (lanes < share.runs && 2 * lanes * share.count <= blockDim.x);
  };
  while (lane_bits < 5 && is_useful(1 << lane_bits)) ++lane_bits;
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  for (int first = 0; first < share.count; first += blockDim.x >> lane_bits) {
    if (first + (threadIdx.x / 32 * 32 >> lane_bits) >= share.count) break;
    const int wanted = first + (threadIdx.x >> lane_bits), filter = min(wanted, share.count - 1);
    const T* weights = share.weights + filter * share.runs * kWidth;
    const float scale = share.scales[filter], bias = share.biases[filter];
    float sum[1] = {};
    for (int run = lane; run < share.runs && wanted == filter; run += kRuns * lanes) {
      Run<T, kWidth> runs[kRuns];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        runs[i] = Run<T, kWidth>::load_or_zero(weights + (run + i * lanes) * kWidth,
                                               run + i * lanes < share.runs);
      }
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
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
    if (lane == 0 && wanted == filter) take(share.first + filter, sum[0]);
  }
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1)
    excite_kernel(const __grid_constant__ ExciteArguments a) {
  extern __shared__ __align__(16) char shared[];
  const Excitation& e = a.e;
  float* partial = reinterpret_cast<float*>(shared);
  float *means = partial + blockDim.x * kWidth, *hidden = means + e.x.c;
  Share<T> squeezed(e.squeeze, e.hidden, e.x.c), excited(e.excite, e.x.c, e.hidden);
  if (a.staged_at > 0) {
    wait_for_weights(e.has_constant_weights);
    excited.stage(squeezed.stage(shared + a.staged_at));
  } else if (blockIdx.x == 0 && threadIdx.x == 0) {
    squeezed.prefetch(), excited.prefetch();
  }
  if (e.hidden + threadIdx.x < excited.runs * kWidth) hidden[e.hidden + threadIdx.x] = 0;
  wait_for_previous_kernel();

  sum_pixels<T>(a, partial);
  synchronize_image();
  for (int channel = threadIdx.x; channel < e.x.c; channel += blockDim.x) {
    float sum = 0;
#pragma unroll
    for (int rank = 0; rank < kMaxSplits; ++rank)
      sum += rank < gridDim.y ? *of_block(rank, partial + channel) : 0.f;
    means[channel] = sum / (e.x.h * e.x.w);
  }
  wait_for_copies<0>();
  __syncthreads();
  apply_layer<T>(e.squeeze, squeezed, means, [&](int filter, float value) {
    for (int rank = 0; rank < gridDim.y; ++rank) *of_block(rank, hidden + filter) = value;
  });
  synchronize_image();
  apply_layer<T>(e.excite, excited, hidden, [&](int filter, float value) {
    *e.y.at<T>({int(blockIdx.x), 0, 0}, filter) = static_cast<T>(value);
  });
}

template <class T>
void launch_excite(const Excitation& e, const Queue& queue) {
  constexpr int kPixels = kPixelBytesInFlight / sizeof(Run<T, kWidth>);
  const Device& device = queue.device;
  int cluster = device.largest_cluster;
  // Large clusters do not pack tightly.
  while (cluster > 1 && int64_t{e.x.n} * cluster > device.multiprocessors - 4 * (cluster - 2))
    cluster /= 2;
  // A few small images are a matter of latency, which more threads only add to.
  const int runs = e.x.c / kWidth, wanted = ceil_div(e.x.h * e.x.w, kPixels * cluster);
  const bool is_small = cluster == kMaxSplits && int64_t{runs} * wanted <= kMaxThreads / 2;
  const int threads = is_small ? kMaxThreads / 2 : kMaxThreads;
  const int bytes = sizeof(float) * (threads * kWidth + e.x.c + round_up(e.hidden, kWidth));
  const int staged =
      Share<T>::bytes(e.hidden, e.x.c, cluster) + Share<T>::bytes(e.x.c, e.hidden, cluster);
  const bool stages = bytes + staged <= device.shared_bytes_per_block;
  launch<excite_kernel<T>>(
      {dim3(e.x.n, cluster), dim3(threads), bytes + stages * staged, cluster}, queue,
      ExciteArguments{e, Divisor(runs), std::min(threads / runs, wanted), stages ? bytes : 0});
}

}  // namespace

void run(const Excitation& e, const Queue& queue) {
  with_float_type(e.type, [&](auto element) { launch_excite<decltype(element)>(e, queue); });
}

}  // namespace convpack::cuda
