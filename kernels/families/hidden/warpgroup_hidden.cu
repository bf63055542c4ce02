// A narrow MLP, whose wide middle never reaches memory. Each warpgroup works alone on 64 pixels,
// and keeps their inputs and their sums in registers while it goes through the hidden channels.
#include "generated/wgmma.cuh"
#include "kernels/families/gemm_sm80/loaders.cuh"
#include "kernels/families/gemm_sm90/ptx.cuh"
#include "kernels/families/hidden/hidden.h"
#include "kernels/families/support/filter_order.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/pairs.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kChunk = HiddenLayout::kChunk, kGroup = HiddenLayout::kGroup;
constexpr int kWarpgroups = HiddenLayout::kWarpgroups, kThreads = 128 * kWarpgroups;
constexpr int kWarpPixels = HiddenLayout::kWarpPixels, kPixels = 4 * kWarpPixels;
constexpr int kStepChannels = kStepBytes / 2, kChunkSteps = kChunk / kStepChannels;

struct HiddenArguments {
  Convolution conv;
  HiddenLayer hidden;
  HiddenLayout layout;
  PixelIndexer indexer;
  Sweep sweep;
  int tiles;
};

template <class T, int Width>
class Mlp {
  static constexpr int kSteps = Width / kStepChannels, kPitch = HiddenLayout::pixel_pitch(Width);
  static constexpr int kFirstBytes = HiddenLayout::first_bytes(Width),
                       kChunkBytes = HiddenLayout::chunk_bytes(Width);

 public:
  __device__ Mlp(const HiddenArguments& a, char* shared, int warp)
      : a_(a),
        shared_(shared_address(shared)),
        pixels_(shared_ + a.layout.pixels_at + warp * kWarpPixels * kPitch),
        table_(reinterpret_cast<const float4*>(shared + a.layout.table_at)),
        warp_(warp % 4) {}

  __device__ void load_weights() const {
    constexpr int kRuns = Width / 8, kChunkRuns = kChunk / 8;
    const int hidden = a_.hidden.channels, padded = a_.layout.chunks * kChunk;
    const int channels = a_.conv.x.c;
    for (unsigned i = threadIdx.x; i < padded * kRuns; i += kThreads) {
      const int filter = i / kRuns, channel = i % kRuns * 8;
      copy_global_to_shared<kVectorBytes>(
          shared_ + filter / kChunk * kChunkBytes +
              swizzled(channel / kChunk * kChunk + filter % kChunk, channel % kChunk * 2),
          static_cast<const T*>(a_.hidden.layer.weights) + filter * channels + channel,
          filter < hidden && channel < channels);
    }
    for (unsigned i = threadIdx.x; i < padded * kRuns; i += kThreads) {
      const int chunk = i / (Width * kChunkRuns), column = i / kChunkRuns % Width;
      const int filter = filter_of_column(column), channel = chunk * kChunk + i % kChunkRuns * 8;
      copy_global_to_shared<kVectorBytes>(
          shared_ + chunk * kChunkBytes + kFirstBytes + swizzled(column, channel % kChunk * 2),
          static_cast<const T*>(a_.conv.weights) + filter * hidden + channel,
          filter < a_.conv.epilogue.y.c && channel < hidden);
    }
    // Two scales and two biases for each pair of channels.
    for (unsigned i = threadIdx.x; i < padded; i += kThreads) {
      const int channel = i / 2 * 2;
      copy_global_to_shared<8>(shared_ + a_.layout.table_at + 8 * i,
                               a_.hidden.layer.table + i % 2 * hidden + channel, channel < hidden);
    }
  }

  // Two lanes share a pixel.
  __device__ void start_loading(int tile) const {
    const Image &x = a_.conv.x, &residual = a_.conv.epilogue.residual;
    const int row = lane() / 2, first = lane() % 2 * 8;
    const Pixel pixel = a_.indexer(min(first_pixel(tile) + row, x.pixels() - 1));
#pragma unroll
    for (int channel = first; channel < first + Width; channel += kStepChannels) {
      copy_global_to_shared<kVectorBytes>(pixels_ + row * kPitch + 2 * channel,
                                          x.at<const T>(pixel, 0) + channel, channel < x.c);
    }
    commit_copies();
    if (a_.conv.epilogue.residual_place == Residual::kNone) return;
    const T* addends = residual.at<const T>(pixel, 0);
    prefetch_to_l2(addends + lane() % 2 * (residual.c - 1));
    prefetch_to_l2(addends + residual.c / 2);
  }

  __device__ void take_pixels() {
    wait_for_copies<0>();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      load_fragments(x_[step],
                     pixels_ + lane() % 16 * kPitch + lane() / 16 * 16 + step * kStepBytes);
    __syncwarp();
  }

  __device__ void compute(int tile) {
    float hidden[kChunk / 2] = {}, sums[Width / 2] = {};
    start_hidden(hidden, 0);
    wait_for_products<0>();
#pragma unroll 1
    for (int chunk = 0; chunk < a_.layout.chunks; ++chunk) {
      uint32_t operands[kChunkSteps][4];
      pin_all(hidden);
      finish_hidden(operands, hidden, chunk);
      const uint64_t filters = operand_at(shared_ + chunk * kChunkBytes + kFirstBytes);
      pin_all(operands), pin_all(sums);
      begin_products();
#pragma unroll
      for (int step = 0; step < kChunkSteps; ++step)
        start_product(T{}, sums, operands[step], filters + step * kStepBytes / 16, true);
      commit_products();
      if (chunk + 1 < a_.layout.chunks) start_hidden(hidden, chunk + 1);
      wait_for_products<0>();
      pin_all(operands), pin_all(sums), pin_all(x_);
    }
    finish(sums, tile);
  }

 private:
  static __device__ int lane() { return threadIdx.x % 32; }
  __device__ int first_pixel(int tile) const {
    return a_.sweep(tile) * kPixels + warp_ * kWarpPixels;
  }

  __device__ void start_hidden(float (&hidden)[kChunk / 2], int chunk) const {
    const uint64_t filters = operand_at(shared_ + chunk * kChunkBytes);
    begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int byte = step / kChunkSteps * kChunk * kSliceBytes + step % kChunkSteps * kStepBytes;
      start_product(T{}, hidden, x_[step], filters + byte / 16, step > 0);
    }
    commit_products();
  }

  __device__ void finish_hidden(uint32_t (&operands)[kChunkSteps][4],
                                const float (&hidden)[kChunk / 2], int chunk) const {
    float values[kChunk / 2];
#pragma unroll
    for (int i = 0; i < kChunk / 2; i += 2) {
      const float4 pair = table_[chunk * (kChunk / 2) + i / 4 * 4 + lane() % 4];
      values[i] = hidden[i] * pair.x + pair.z, values[i + 1] = hidden[i + 1] * pair.y + pair.w;
    }
    a_.hidden.layer.activation.template apply_common<T>(values);
#pragma unroll
    for (int i = 0; i < kChunk / 4; ++i)
      operands[i / 4][i % 4] = narrowed<T>(values[2 * i], values[2 * i + 1]);
    // An infinite input times a weight of zero must not reach the second layer.
    const int channels = a_.hidden.channels - chunk * kChunk;
    if (channels >= kChunk) return;
#pragma unroll
    for (int i = 0; i < kChunk / 4; ++i) {
      if (i / 2 * 8 >= channels) operands[i / 4][i % 4] = 0;
    }
  }

  // The groups take turns in the first one's registers, so that the epilogue's code exists once.
  __device__ void finish(const float (&sums)[Width / 2], int tile) const {
    constexpr int kValues = kGroup / 2;
    const int upper = first_pixel(tile) + lane() / 4, count = a_.conv.x.pixels();
    const Pixel pixels[] = {a_.indexer(upper), a_.indexer(upper + 8)};
    const bool exists[] = {upper < count, upper + 8 < count};
    float all[Width / 2];
#pragma unroll
    for (int i = 0; i < Width / 2; ++i)
      all[i] = copy_of(sums[i / kValues * kValues + i % 8 / 2 * 4 + i / 8 % 2 * 2 + i % 2]);
#pragma unroll 1
    for (int filter = first_filter_of_lane(); filter < a_.conv.epilogue.y.c; filter += kGroup) {
      a_.conv.epilogue.template finish<T>(reinterpret_cast<const float (&)[kValues]>(all), pixels,
                                          exists, filter, VectorAccess<8>{});
#pragma unroll
      for (int i = kValues; i < Width / 2; ++i) all[i - kValues] = all[i];
    }
  }

  const HiddenArguments& a_;
  uint32_t shared_, pixels_;
  const float4* table_;
  int warp_;  // Of its warpgroup.
  uint32_t x_[kSteps][4];
};

template <class T, int Width>
__global__ void __launch_bounds__(kThreads, 1)
    hidden_kernel(const __grid_constant__ HiddenArguments a) {
  extern __shared__ __align__(1024) char hidden_memory[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int first = warp / 4 * gridDim.x + blockIdx.x, step = kWarpgroups * gridDim.x;
  Mlp<T, Width> mlp(a, hidden_memory, warp);
  wait_for_weights(a.conv.has_constant_weights);
  mlp.load_weights();
  commit_copies();
  wait_for_previous_kernel();
  if (first < a.tiles) mlp.start_loading(first);
  wait_for_copies<0>();
  fence_for_engines();
  __syncthreads();

#pragma unroll 1
  for (int tile = first; tile < a.tiles; tile += step) {
    mlp.take_pixels();
    if (tile + step < a.tiles) mlp.start_loading(tile + step);
    __syncwarp();
    mlp.compute(tile);
  }
}

template <class T, int Width = kGroup>
void launch_with(const HiddenArguments& a, const Queue& queue) {
  if constexpr (Width < HiddenLayout::kMostWidth) {
    if (a.layout.width > Width) return launch_with<T, Width + kGroup>(a, queue);
  }
  launch<hidden_kernel<T, Width>>(
      {dim3(std::min(a.tiles, queue.device.multiprocessors)), dim3(kThreads), a.layout.bytes},
      queue, a);
}

}  // namespace

void launch_hidden(const Convolution& conv, const Queue& queue) {
  const HiddenLayer& hidden = *conv.part<HiddenLayer>();
  const int tiles = ceil_div(conv.x.pixels(), kPixels);
  const HiddenArguments a{conv,
                          hidden,
                          HiddenLayout(conv.x.c, hidden.channels, conv.epilogue.y.c, queue.device),
                          PixelIndexer(conv.x.h, conv.x.w),
                          Sweep::next(tiles),
                          tiles};
  with_half_type(conv.type, [&](auto element) { launch_with<decltype(element)>(a, queue); });
}

}  // namespace convpack::cuda
