// Short rows take one launch, and are read once. Images take three: the moments of their parts,
// those of their groups, and the results.
#include "kernels/families/kernels.h"
#include "kernels/families/norm/parts.h"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/pairs.cuh"
#include "kernels/families/support/ptx.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kWidth = Standardization::kWidth, kRowThreads = 128;

using Factors = Standardization::Factors;

// Of several runs of x. All loads start before the first is needed.
template <int Runs, class Offset>
__device__ __forceinline__ void load_runs(float (&values)[Runs][kWidth], const Standardization& s,
                                          const Offset& offset_of) {
  if (s.x_type == DataType::kFloat32) {
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      const auto own =
          Run<float, kWidth>::load(static_cast<const float*>(s.x.data) + offset_of(run));
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[run][i] = own[i];
    }
    return;
  }
  uint4 bits[Runs];
#pragma unroll
  for (int run = 0; run < Runs; ++run)
    bits[run] =
        *reinterpret_cast<const uint4*>(static_cast<const __half*>(s.x.data) + offset_of(run));
  const auto widen = [&](auto element) {
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      const uint32_t words[] = {bits[run].x, bits[run].y, bits[run].z, bits[run].w};
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const float2 pair = widened<decltype(element)>(words[i]);
        values[run][2 * i] = pair.x, values[run][2 * i + 1] = pair.y;
      }
    }
  };
  s.x_type == DataType::kFloat16 ? widen(__half{}) : widen(__nv_bfloat16{});
}

__device__ __forceinline__ float sum_over_lanes(float value, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

struct NormArguments {
  Standardization s;
  Sweep sweep;
};

// blockDim.x lanes share a row.
template <class T, int Runs>
__global__ void __launch_bounds__(kRowThreads)
    row_norm_kernel(const __grid_constant__ NormArguments a) {
  const Standardization& s = a.s;
  const int row = a.sweep(blockIdx.x) * blockDim.y + threadIdx.y, lanes = blockDim.x;
  const int start = min(row, s.x.n - 1) * s.x.stride_n;
  const auto channel_of = [&](int run) -> int { return (run * lanes + threadIdx.x) * kWidth; };
  if (threadIdx.y == 0) prefetch_to_l2(s.epilogue.table + min(threadIdx.x * 32, 2 * s.x.c - 1));
  wait_for_previous_kernel();

  float values[Runs][kWidth];
  load_runs(values, s, [&](int run) { return start + min(channel_of(run), s.x.c - kWidth); });
  const auto sum_of = [&](const auto& term) {
    float sum = 0;
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (i < s.channels - channel_of(run)) sum += term(values[run][i]);
      }
    }
    return sum_over_lanes(sum, lanes);
  };
  const float mean = sum_of([](float value) { return value; }) / s.channels;
  const float spread = sum_of([&](float value) { return (value - mean) * (value - mean); });
  const auto [center, factor] = s.factors_of({mean, spread}, s.channels);
#pragma unroll
  for (int run = 0; run < Runs; ++run) {
    if (row >= s.x.n || channel_of(run) >= s.x.c) return;
#pragma unroll
    for (float& value : values[run]) value = (value - center) * factor;
    s.epilogue.finish<T>(values[run], {row, 0, 0}, channel_of(run));
  }
}

template <class T, int Runs>
void launch_rows(const Standardization& s, int lanes, const Queue& queue) {
  const int rows = kRowThreads / lanes, blocks = ceil_div(s.x.n, rows);
  launch<row_norm_kernel<T, Runs>>({dim3(blocks), dim3(lanes, rows)}, queue,
                                   NormArguments{s, Sweep::next(blocks)});
}

template <class T>
void normalize_rows(const Standardization& s, const Queue& queue) {
  // Several runs to a lane keep more loads in flight, where there are rows enough to fill the GPU.
  const int runs = s.x.c / kWidth;
  const int most = int64_t{s.x.n} * runs < queue.device.multiprocessors * 1024 ? 1 : 4;
  int lanes = std::min(runs, 2);
  while (lanes < 32 && lanes * most < runs) lanes *= 2;
  const int each = ceil_div(runs, lanes);
  each == 1   ? launch_rows<T, 1>(s, lanes, queue)
  : each <= 3 ? launch_rows<T, 3>(s, lanes, queue)
  : each == 4 ? launch_rows<T, 4>(s, lanes, queue)
              : launch_rows<T, Standardization::kMostRowChannels / kWidth / 32>(s, lanes, queue);
}

// A block has one part of an image's pixels, and blockDim.x runs of their channels.
struct Part {
  __device__ explicit Part(const NormArguments& a) {
    const Standardization& s = a.s;
    const int strips = ceil_div<int>(s.x.c, blockDim.x * kWidth), block = a.sweep(blockIdx.x);
    channel = (block % strips * blockDim.x + threadIdx.x) * kWidth;
    number = block / strips % s.parts(), image = block / strips / s.parts();
    first = number * s.part_pixels, end = min(first + s.part_pixels, s.x.w);
    start = image * s.x.stride_n + min(channel, s.x.c - kWidth);
  }

  // Past the end, it repeats the first pixel.
  __device__ void load(float (&values)[NormParts::kInFlight][kWidth], const Standardization& s,
                       int pixel) const {
    load_runs(values, s, [&](int i) {
      const int own = pixel + i * blockDim.y;
      return start + (own < end ? own : first) * s.x.stride_w;
    });
  }

  int channel, number, image, first, end, start;
};

__device__ Factors* factors_at(const Standardization& s, int image) {
  return static_cast<Factors*>(s.scratch) + int64_t{image} * s.x.c;
}

__device__ Moments* moments_at(const Standardization& s, int image, int part) {
  return static_cast<Moments*>(s.scratch) + (s.x.n + int64_t{image} * s.parts() + part) * s.x.c;
}

// It sums distances from the part's first pixel, so that a large mean costs no digits.
__global__ void __launch_bounds__(NormParts::kThreads)
    part_moments_kernel(const __grid_constant__ NormArguments a) {
  __shared__ float2 all_sums[NormParts::kThreads * kWidth];
  __shared__ float pivots[NormParts::kMostRuns * kWidth];
  const Standardization& s = a.s;
  const Part part(a);
  wait_for_previous_kernel();

  float pivot[1][kWidth];
  load_runs(pivot, s, [&](int) { return part.start + part.first * s.x.stride_w; });
  float2 sums[kWidth] = {};
  for (int pixel = part.first + threadIdx.y; pixel < part.end;
       pixel += NormParts::kInFlight * blockDim.y) {
    float values[NormParts::kInFlight][kWidth];
    part.load(values, s, pixel);
#pragma unroll
    for (const auto& run : values) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float distance = run[i] - pivot[0][i];
        sums[i].x += distance, sums[i].y += distance * distance;
      }
    }
  }
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, channels = blockDim.x * kWidth;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    all_sums[thread * kWidth + i] = sums[i];
    if (threadIdx.y == 0) pivots[thread * kWidth + i] = pivot[0][i];
  }
  __syncthreads();
  const int channel = part.channel - threadIdx.x * kWidth + thread;
  if (thread >= channels || channel >= s.x.c) return;
  float2 total{};
  for (int row = 0; row < blockDim.y; ++row) {
    const float2 own = all_sums[row * channels + thread];
    total.x += own.x, total.y += own.y;
  }
  const float mean = total.x / (part.end - part.first);
  moments_at(s, part.image, part.number)[channel] = {pivots[thread] + mean,
                                                     larger(total.y - mean * total.x, 0.f)};
}

// A block for each group of each image.
__global__ void __launch_bounds__(NormParts::kThreads)
    group_factors_kernel(const __grid_constant__ NormArguments a) {
  __shared__ float warp_sums[2][NormParts::kThreads / 32];
  const Standardization& s = a.s;
  const int width = s.channels / s.groups, image = blockIdx.x / s.groups;
  const int first = blockIdx.x % s.groups * width;
  const float count = float(width) * s.x.w;
  wait_for_previous_kernel();

  const auto sum_of = [&](float* shared, const auto& term) {
    float sum = 0;
#pragma unroll 4
    for (int item = threadIdx.x; item < s.parts() * width; item += blockDim.x) {
      const int part = item / width;
      sum += term(moments_at(s, image, part)[first + item % width],
                  float(min(s.part_pixels, s.x.w - part * s.part_pixels)));
    }
    sum = sum_over_lanes(sum, 32);
    if (threadIdx.x % 32 == 0) shared[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = 0;
    for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += shared[warp];
    return sum;
  };
  const float pivot = moments_at(s, image, 0)[first].mean;
  const float mean = pivot + sum_of(warp_sums[0], [&](Moments own, float pixels) {
                               return (own.mean - pivot) * pixels;
                             }) / count;
  const float spread = sum_of(warp_sums[1], [&](Moments own, float pixels) {
    return own.spread + (own.mean - mean) * (own.mean - mean) * pixels;
  });
  const Factors factors = s.factors_of({mean, spread}, count);
  const int end = first + width < s.channels ? first + width : s.x.c;
  for (int channel = first + threadIdx.x; channel < end; channel += blockDim.x)
    factors_at(s, image)[channel] = channel < s.channels ? factors : Factors{};
}

template <class T>
__global__ void __launch_bounds__(NormParts::kThreads)
    image_norm_kernel(const __grid_constant__ NormArguments a) {
  constexpr int kPixels = NormParts::kInFlight;
  const Standardization& s = a.s;
  const Part part(a);
  wait_for_previous_kernel();
  if (part.channel >= s.x.c) return;

  const auto factors = Run<Factors, kWidth>::load(factors_at(s, part.image) + part.channel);
  for (int pixel = part.first + threadIdx.y; pixel < part.end; pixel += kPixels * blockDim.y) {
    float values[kPixels][kWidth], results[kPixels * kWidth];
    Pixel pixels[kPixels];
    bool exists[kPixels];
    part.load(values, s, pixel);
#pragma unroll
    for (int p = 0; p < kPixels; ++p) {
      pixels[p] = {part.image, 0, int(pixel + p * blockDim.y)}, exists[p] = pixels[p].w < part.end;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const auto [center, factor] = factors.element[i];
        results[p * kWidth + i] = (values[p][i] - center) * factor;
      }
    }
    s.epilogue.finish<T>(results, pixels, exists, part.channel, VectorAccess<kWidth>{});
  }
}

template <class T>
void normalize_images(const Standardization& s, const Queue& queue) {
  const NormParts shape(s.x);
  const int blocks = s.x.n * s.parts() * shape.strips;
  const LaunchShape parts{dim3(blocks), dim3(shape.runs, shape.pixels)};
  const int moments = s.parts() * (s.channels / s.groups);
  launch<part_moments_kernel>(parts, queue, NormArguments{s, Sweep::next(blocks)});
  launch<group_factors_kernel>(
      {dim3(s.x.n * s.groups),
       dim3(std::min(round_up(ceil_div(moments, 2), 32), NormParts::kThreads))},
      queue, NormArguments{s});
  launch<image_norm_kernel<T>>(parts, queue, NormArguments{s, Sweep::next(blocks)});
}

}  // namespace

void run(const Standardization& s, const Queue& queue) {
  with_float_type(s.type, [&](auto element) {
    using T = decltype(element);
    s.has_rows() ? normalize_rows<T>(s, queue) : normalize_images<T>(s, queue);
  });
}

}  // namespace convpack::cuda
