// The blocks of a cluster divide the channels and the pixels of a few images. The first layer is
// linear, so each applies it to its own sums, and they exchange only the hidden layer's. Then they
// divide the second layer's filters. Before sm_90 a cluster is one block.
#include "kernels/families/gemm_sm90/ptx.cuh"
#include "kernels/families/kernels.h"
#include "kernels/families/pool/excite_layout.h"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/sizes.h"

namespace convpack::cuda {
namespace {

constexpr int kThreads = ExciteLayout::kThreads, kWidth = ExciteLayout::kWidth;

struct ExciteArguments {
  Excitation e;
  ExciteLayout layout;
  float pixel_share;
};

// Leaves the sums of this block's pixels in the first row of `partial`, image after image.
template <class T>
__device__ void sum_pixels(const ExciteArguments& a, float* partial) {
  constexpr int kPixels = ExciteLayout::kPixelBytesInFlight / sizeof(Run<T, kWidth>), kFold = 32;
  const ExciteLayout& layout = a.layout;
  const Image& x = a.e.x;
  const auto [part, slice] = layout.slices.divide(blockIdx.y);
  const auto [sharer, column] = layout.columns.divide(threadIdx.x);
  const auto [image, run] = layout.slice_runs.divide(column);
  const int pixels = x.h * x.w,
            step = layout.sharers * layout.slices.divide(layout.cluster).quotient;
  if (sharer < layout.sharers) {
    const T* start =
        x.at<const T>({min(int(blockIdx.x) * layout.images + image, x.n - 1), 0, 0},
                      min((slice * layout.slice_runs.value() + run) * kWidth, x.c - kWidth));
    Run<float, kWidth> sums{};
#pragma unroll 1
    for (int first = part * layout.sharers + sharer; first < pixels; first += kPixels * step) {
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
  const int width = layout.columns.value() * kWidth;
#pragma unroll 1
  for (int rows = layout.sharers; rows > 1; rows = ceil_div(rows, kFold)) {
    __syncthreads();
    const int left = ceil_div(rows, kFold) * width, end = rows * width;
#pragma unroll 1
    for (int i = threadIdx.x; i < left; i += kThreads) {
      float sum = 0;
#pragma unroll 1
      for (int first = i; first < end; first += 8 * left) {
#pragma unroll
        for (int j = 0; j < 8; ++j) sum += first + j * left < end ? partial[first + j * left] : 0.f;
      }
      partial[i] = sum;
    }
  }
}

// What this block has of one layer. It may end before its LayerShare does.
template <class T>
struct LayerPart {
  __device__ LayerPart(const InnerLayer& layer, const LayerShare& share, int all_filters,
                       int all_runs, int first_filter, int first_run)
      : share(share),
        filters(min(share.filters.value(), all_filters - first_filter)),
        runs(min(share.runs, all_runs - first_run)),
        pitch(all_runs * kWidth),
        weights(static_cast<const T*>(layer.weights) + first_filter * pitch + first_run * kWidth),
        scales(layer.table + first_filter),
        biases(scales + all_filters) {}

  // Starts to copy it.
  __device__ void stage(char* shared, float* table) {
    const int lanes = 1 << share.lane_bits, own_pitch = (share.runs | 1) * kWidth;
    T* target = reinterpret_cast<T*>(shared + share.staged_at);
    // Two lanes at least, which share a sector.
    const int bits = max(share.lane_bits, 1), sharers = max(lanes, 2);
#pragma unroll 1
    for (int filter = threadIdx.x >> bits; filter < filters; filter += kThreads >> bits) {
#pragma unroll 1
      for (int i = (threadIdx.x & (sharers - 1)) * kVectorWidth<T>; i < runs * kWidth;
           i += sharers * kVectorWidth<T>)
        copy_global_to_shared<kVectorBytes>(shared_address(target + filter * own_pitch + i),
                                            weights + filter * pitch + i, true);
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < filters; i += kThreads) {
      copy_global_to_shared<4>(shared_address(table + i), scales + i, true);
      copy_global_to_shared<4>(shared_address(table + filters + i), biases + i, true);
    }
    weights = target, pitch = own_pitch, scales = table, biases = table + filters;
  }

  // Calls `take(image, filter, lane, sum)` in each lane that shares the filter.
  template <class Take>
  __device__ void multiply(const float* inputs, int images, const Take& take) const {
    const int lanes = 1 << share.lane_bits, lane = threadIdx.x & (lanes - 1);
    const int count = images * share.filters.value();
#pragma unroll 1
    for (int first = 0; first + (threadIdx.x / 32 * 32 >> share.lane_bits) < count;
         first += kThreads >> share.lane_bits) {
      const auto [image, filter] = share.filters.divide(first + (threadIdx.x >> share.lane_bits));
      const bool exists = image < images && filter < filters;
      float sums[2] = {};
#pragma unroll 2
      for (int run = lane; run < (exists ? runs : 0); run += lanes) {
        const auto w = Run<T, kWidth>::load(weights + filter * pitch + run * kWidth);
        const auto x = Run<float, kWidth>::load(inputs + (image * share.runs + run) * kWidth);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sums[i % 2] += x[i] * w[i];
      }
      float sum = sums[0] + sums[1];
#pragma unroll 1
      for (int distance = lanes / 2; distance > 0; distance /= 2)
        sum += __shfl_xor_sync(~0u, sum, distance);
      if (exists) take(image, filter, lane, sum);
    }
  }

  __device__ float finished(const Activation& activation, int filter, float sum) const {
    float value[] = {sum * scales[filter] + biases[filter]};
    activation.apply(value);
    return value[0];
  }

  const LayerShare& share;
  int filters, runs, pitch;
  const T* weights;
  const float *scales, *biases;
};

// Each block gets every block's sums, in the order of their ranks.
class Exchange {
 public:
  __device__ Exchange(const ExciteArguments& a, char* shared)
      : inbox(reinterpret_cast<float*>(shared + a.layout.inbox_at)),
        floats(a.layout.images * a.layout.hidden.value()),
        blocks_(a.layout.cluster),
        arrived_{shared_address(shared) + a.layout.barrier_at} {
#if __CUDA_ARCH__ >= 900
    if (blocks_ == 1) return;
    if (threadIdx.x == 0) {
      arrived_.initialize(1), publish_barriers();
      arrived_.arrive_expecting(blocks_ * a.layout.images * a.e.hidden * sizeof(float));
    }
    synchronize_cluster();
#endif
  }

  // All `lanes` have the value.
  __device__ void send(int index, float value, int lane, int lanes) const {
    if (blocks_ == 1) return void(inbox[index] = value);
#if __CUDA_ARCH__ >= 900
    const uint32_t place = shared_address(inbox + blockIdx.y * floats + index);
#pragma unroll 1
    for (int rank = lane; rank < blocks_; rank += lanes)
      send_one(in_block(rank, place), value, in_block(rank, arrived_.address));
#endif
  }

  __device__ void await() const {
#if __CUDA_ARCH__ >= 900
    if (blocks_ > 1) return arrived_.wait(0);
#endif
    __syncthreads();
  }

  float* const inbox;
  const int floats;  // From each block.

 private:
  int blocks_;
  Barrier arrived_;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    excite_kernel(const __grid_constant__ ExciteArguments a) {
  extern __shared__ __align__(16) char excite_memory[];
  const Excitation& e = a.e;
  const ExciteLayout& layout = a.layout;
  const int first_run = layout.slices.divide(blockIdx.y).remainder * layout.squeeze.runs;
  const int first_filter = blockIdx.y * layout.excite.filters.value();
  LayerPart<T> squeeze(e.squeeze, layout.squeeze, e.hidden, e.x.c / kWidth, 0, first_run);
  LayerPart<T> excite(e.excite, layout.excite, e.x.c, layout.excite.runs, first_filter, 0);
  if (layout.stages) {
    float* tables = reinterpret_cast<float*>(excite_memory + layout.tables_at);
    wait_for_weights(e.has_constant_weights);
    squeeze.stage(excite_memory, tables), excite.stage(excite_memory, tables + 2 * e.hidden);
    commit_copies();
  }
  const Exchange exchange(a, excite_memory);
  wait_for_previous_kernel();

  float* sums = reinterpret_cast<float*>(excite_memory);
  sum_pixels<T>(a, sums);
  wait_for_copies<0>();
  __syncthreads();
  squeeze.multiply(sums, layout.images, [&](int image, int filter, int lane, float sum) {
    exchange.send(image * layout.hidden.value() + filter, sum, lane, 1 << layout.squeeze.lane_bits);
  });
  exchange.await();

  // The hidden layer takes the place of the first block's sums.
#pragma unroll 1
  for (int i = threadIdx.x; i < exchange.floats; i += kThreads) {
    const int filter = layout.hidden.divide(i).remainder;
    float sum = 0;
#pragma unroll
    for (int rank = 0; rank < kMaxSplits; ++rank)
      sum += rank < layout.cluster ? exchange.inbox[rank * exchange.floats + i] : 0.f;
    exchange.inbox[i] =
        filter < e.hidden ? squeeze.finished(e.squeeze.activation, filter, sum * a.pixel_share) : 0;
  }
  __syncthreads();
  excite.multiply(exchange.inbox, layout.images, [&](int image, int filter, int lane, float sum) {
    const int n = blockIdx.x * layout.images + image;
    if (lane == 0 && n < e.x.n)
      *e.y.at<T>({n, 0, 0}, first_filter + filter) =
          T(excite.finished(e.excite.activation, filter, sum));
  });
}

}  // namespace

void run(const Excitation& e, const Queue& queue) {
  const ExciteLayout layout(e, queue.device);
  const LaunchShape shape{dim3(ceil_div(e.x.n, layout.images), layout.cluster), dim3(kThreads),
                          layout.bytes, layout.cluster};
  with_float_type(e.type, [&](auto element) {
    launch<excite_kernel<decltype(element)>>(shape, queue,
                                             ExciteArguments{e, layout, 1.f / (e.x.h * e.x.w)});
  });
}

}  // namespace convpack::cuda
