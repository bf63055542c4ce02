// Group and instance norms. Small images take one launch, in which a cluster has whole groups.
// Large ones take three: the moments of their parts, those of their groups, and the results.
#include <cooperative_groups.h>

#include "kernels/families/norm/layout.h"
#include "kernels/families/norm/runs.cuh"
#include "kernels/families/support/ptx.cuh"

namespace convpack::cuda {

extern __shared__ __align__(16) char norm_memory[];

namespace {

constexpr int kThreads = NormLayout::kThreads, kPixels = NormLayout::kPixels;

struct ImageArguments {
  Standardization s;
  NormLayout layout;
  Sweep sweep;
};

// Sums of distances from a pivot among the values, so that a large mean costs no digits.
struct Tally {
  __device__ void add(Moments moments, float count) {
    const float distance = moments.mean - pivot;
    sum += count * distance, squares += moments.spread + count * distance * distance;
  }

  __device__ Moments moments(float count) const {
    return {pivot + sum / count, larger(squares - sum / count * sum, 0.f)};
  }

  float pivot, sum = 0, squares = 0;
};

__device__ int pixels_of_part(const ImageArguments& a, int part) {
  return min(a.layout.part_pixels, a.s.x.w - part * a.layout.part_pixels);
}

// A channel's results are (x - center) * scale + bias.
struct alignas(16) Affine {
  // The epilogue's own. The table is a constant, so a kernel can read it before its turn.
  static __device__ Affine of_channel(const Standardization& s, int channel) {
    return channel < s.channels
               ? Affine{0, s.epilogue.table[channel], s.epilogue.table[s.x.c + channel]}
               : Affine{};
  }

  __device__ Affine after(Standardization::Factors factors) const {
    return {factors.center, factors.factor * scale, bias};
  }

  float center, scale, bias;
};

struct SumMemory {
  // A gap after each thread's sums avoids bank conflicts.
  __device__ float2& sum(int index) { return sums[index + index / kWidth]; }

  float2 sums[kThreads * (kWidth + 1)];
  float pivots[NormLayout::kMostChannels];
};

// The staged part follows it.
struct ClusterMemory : SumMemory {
  Moments of_parts[kMaxSplits][NormLayout::kMostChannels];
  Affine affines[NormLayout::kMostChannels];
};

// Likewise, where the one group is all channels.
struct alignas(16) WholeMemory {
  float2 sums[kThreads];
  Moments of_parts[kMaxSplits];
};

static_assert(sizeof(ClusterMemory) <= NormLayout::kClusterBytes);

template <bool IsStaged>
class Part {
 public:
  __device__ Part(const ImageArguments& a, int image, int strip, int number)
      : image(image),
        number(number),
        thread(threadIdx.y * blockDim.x + threadIdx.x),
        first_channel(strip * a.layout.channels),
        s_(a.s),
        channel_(first_channel + threadIdx.x * kWidth),
        first_(number * a.layout.part_pixels),
        end_(first_ + pixels_of_part(a, number)),
        start_(image * s_.x.stride_n + min(channel_, s_.x.c - kWidth)) {}

  // Where each block has one part.
  static __device__ Part of_block(const ImageArguments& a) {
    const auto [rest, strip] = a.layout.strips.divide(a.sweep(blockIdx.x));
    const auto [image, number] = a.layout.parts.divide(rest);
    return {a, image, strip, number};
  }

  // Starts to copy what this thread reads. A GPU keeps more of such loads in flight.
  __device__ void stage(char* shared) {
    const int run_bytes = kWidth * size_of(s_.x_type);
    uint32_t target = shared_address(shared) + thread * run_bytes;
    for (int pixel = first_ + threadIdx.y * kPixels; pixel < end_; pixel += blockDim.y * kPixels) {
#pragma unroll
      for (int i = 0; i < kPixels; ++i, target += threads() * run_bytes) {
        const char* source = static_cast<const char*>(s_.x.data) +
                             int64_t{offset_of(pixel + i)} * size_of(s_.x_type);
        copy_global_to_shared<16>(target, source, true);
        if (run_bytes > 16) copy_global_to_shared<16>(target + 16, source + 16, true);
      }
    }
    commit_copies();
    staged_ = shared;
  }

  // The whole block calls it. Each of its first threads gets those of one channel.
  __device__ Moments moments() const {
    SumMemory& memory = *reinterpret_cast<SumMemory*>(norm_memory);
    float* pivots = memory.pivots;
    float pivot[1][kWidth];
    load_runs(pivot, s_.x_type, s_.x.data, [&](int) { return offset_of(first_); });
    if (IsStaged) wait_for_copies<0>();
    float2 sums[kWidth] = {};
    for_each_pass([&](int, const float (&values)[kPixels][kWidth]) {
#pragma unroll
      for (int i = 0; i < kPixels * kWidth; ++i) {
        const float distance = values[i / kWidth][i % kWidth] - pivot[0][i % kWidth];
        sums[i % kWidth].x += distance, sums[i % kWidth].y += distance * distance;
      }
    });
    const int channels = blockDim.x * kWidth, sharers = blockDim.y / kWidth;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      memory.sum(thread * kWidth + i) = sums[i];
      if (threadIdx.y == 0) pivots[thread * kWidth + i] = pivot[0][i];
    }
    const auto total_of = [&](int step, int end) {
      float2 total{};
      __syncthreads();
#pragma unroll 4
      for (int i = thread; i < end && thread < step; i += step)
        total.x += memory.sum(i).x, total.y += memory.sum(i).y;
      return total;
    };
    const float2 share = total_of(sharers * channels, blockDim.y * channels);
    if (thread < sharers * channels) memory.sum(thread) = share;
    const float2 total = total_of(channels, sharers * channels);
    return Tally{pivots[min(thread, channels - 1)], total.x, total.y}.moments(end_ - first_);
  }

  // The whole block calls it. Its first warp gets those of all channels together.
  __device__ Moments whole_moments(float2* of_threads) const {
    float pivot[1][kWidth];
    load_runs(pivot, s_.x_type, s_.x.data, [&](int) { return offset_of(first_) - channel_; });
    wait_for_copies<0>();
    float2 sums[kWidth] = {};
    for_each_pass([&](int pixel, const float (&values)[kPixels][kWidth]) {
#pragma unroll
      for (int i = 0; i < kPixels * kWidth; ++i) {
        const float distance =
            pixel + i / kWidth < end_ ? values[i / kWidth][i % kWidth] - pivot[0][0] : 0;
        sums[i % kWidth].x += distance, sums[i % kWidth].y += distance * distance;
      }
    });
    float2 total{};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (channel_ + i < s_.channels) total.x += sums[i].x, total.y += sums[i].y;
    }
    of_threads[thread] = total, total = {};
    __syncthreads();
    if (thread >= 32) return {};
#pragma unroll
    for (int i = thread; i < thread + kThreads; i += 32) {
      if (i < threads()) total.x += of_threads[i].x, total.y += of_threads[i].y;
    }
    return Tally{pivot[0][0], sum_over_lanes(total.x, 32), sum_over_lanes(total.y, 32)}.moments(
        float(s_.channels) * (end_ - first_));
  }

  // `affine_of` takes the index of one of this thread's channels.
  template <class T, class AffineOf>
  __device__ void write(const AffineOf& affine_of) const {
    if (channel_ >= s_.x.c) return;
    Affine own[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) own[i] = affine_of(i);
    for_each_pass([&](int pixel, const float (&values)[kPixels][kWidth]) {
      float results[kPixels * kWidth];
#pragma unroll
      for (int i = 0; i < kPixels * kWidth; ++i) {
        const auto [center, scale, bias] = own[i % kWidth];
        results[i] = (values[i / kWidth][i % kWidth] - center) * scale + bias;
      }
      const Pixel first = s_.pixel_of(image, pixel);
      s_.epilogue.finish_strip<T, kWidth>(results, first, channel_);
      if (!s_.reflects()) return;
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        s_.reflect(Run<T, kWidth>::rounded(results + i * kWidth), {image, first.h, first.w + i},
                   channel_);
      }
    });
  }

  const int image, number, thread, first_channel;

 private:
  static __device__ int threads() { return blockDim.x * blockDim.y; }

  // The part's first pixel stands for those past its end.
  __device__ int offset_of(int pixel) const {
    return start_ + (pixel < end_ ? pixel : first_) * s_.x.stride_w;
  }

  template <class Use>
  __device__ void for_each_pass(const Use& use) const {
    int slot = thread;
#pragma unroll 1
    for (int pixel = first_ + threadIdx.y * kPixels; pixel < end_;
         pixel += blockDim.y * kPixels, slot += kPixels * threads()) {
      float values[kPixels][kWidth];
      load_runs(values, s_.x_type, IsStaged ? staged_ : s_.x.data, [&](int i) {
        return IsStaged ? (slot + i * threads()) * kWidth : offset_of(pixel + i);
      });
      use(pixel, values);
    }
  }

  const void* staged_ = nullptr;
  const Standardization& s_;
  const int channel_, first_, end_, start_;
};

// A block's memory exists only once it has started.
__device__ void announce_block() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;");
#endif
}

// All threads call it. Those that have moments put them at that place in every block.
__device__ void share_with_cluster(Moments moments, Moments* place, bool has_moments) {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
  const auto cluster = cooperative_groups::this_cluster();
  for (int rank = 0; rank < gridDim.y && has_moments; ++rank)
    *cluster.map_shared_rank(place, rank) = moments;
  cluster.sync();
#else
  if (has_moments) *place = moments;
  __syncthreads();
#endif
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    whole_norm_kernel(const __grid_constant__ ImageArguments a) {
  WholeMemory& memory = *reinterpret_cast<WholeMemory*>(norm_memory);
  const Standardization& s = a.s;
  Part<true> part(a, a.sweep(blockIdx.x), 0, blockIdx.y);
  Affine affines[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) affines[i] = Affine::of_channel(s, threadIdx.x * kWidth + i);
  announce_block();
  wait_for_previous_kernel();
  part.stage(norm_memory + sizeof memory);
  share_with_cluster(part.whole_moments(memory.sums), &memory.of_parts[blockIdx.y],
                     part.thread == 0);
  Tally tally{memory.of_parts[0].mean};
  for (int rank = 0; rank < gridDim.y; ++rank)
    tally.add(memory.of_parts[rank], float(s.channels) * pixels_of_part(a, rank));
  const float count = float(s.channels) * s.x.w;
  const auto factors = s.factors_of(tally.moments(count), count);
  part.write<T>([&](int i) {
    return threadIdx.x * kWidth + i < s.channels ? affines[i].after(factors) : Affine{};
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    cluster_norm_kernel(const __grid_constant__ ImageArguments a) {
  ClusterMemory& memory = *reinterpret_cast<ClusterMemory*>(norm_memory);
  auto& of_parts = memory.of_parts;
  Affine* affines = memory.affines;
  const Standardization& s = a.s;
  const auto [image, strip] = a.layout.strips.divide(a.sweep(blockIdx.x));
  Part<true> part(a, image, strip, blockIdx.y);
  const int own = part.thread, width = s.channels / s.groups;
  const bool has_channel = own < a.layout.channels;
  const Affine affine = Affine::of_channel(s, part.first_channel + min(own, a.layout.channels - 1));
  announce_block();
  wait_for_previous_kernel();
  part.stage(norm_memory + sizeof memory);
  share_with_cluster(part.moments(), &of_parts[blockIdx.y][own], has_channel);
  if (has_channel) {
    Tally tally{of_parts[0][own].mean};
    for (int rank = 0; rank < gridDim.y; ++rank)
      tally.add(of_parts[rank][own], pixels_of_part(a, rank));
    of_parts[0][own] = tally.moments(s.x.w);
  }
  __syncthreads();
  if (has_channel) {
    const int first = own / width * width;
    Tally tally{of_parts[0][first].mean};
    for (int i = first; i < min(first + width, a.layout.channels); ++i)
      tally.add(of_parts[0][i], s.x.w);
    const float count = float(width) * s.x.w;
    affines[own] = part.first_channel + own < s.channels
                       ? affine.after(s.factors_of(tally.moments(count), count))
                       : Affine{};
  }
  __syncthreads();
  part.write<T>([&](int i) { return affines[threadIdx.x * kWidth + i]; });
}

__device__ Affine* affines_at(const Standardization& s, int image) {
  return static_cast<Affine*>(s.scratch) + int64_t{image} * s.x.c;
}

// Those of one channel's parts are adjacent.
__device__ Moments* moments_at(const ImageArguments& a, int image, int channel) {
  return reinterpret_cast<Moments*>(affines_at(a.s, a.s.x.n)) +
         (int64_t{image} * a.s.x.c + channel) / a.layout.pooled * a.layout.parts.value();
}

__global__ void __launch_bounds__(kThreads, 4)
    part_moments_kernel(const __grid_constant__ ImageArguments a) {
  const auto part = Part<false>::of_block(a);
  wait_for_previous_kernel();
  Moments moments = part.moments();
  if (part.thread >= round_up(a.layout.channels, 32)) return;
  for (int distance = 1; distance < a.layout.pooled; distance *= 2) {
    const float step = __shfl_xor_sync(~0u, moments.mean, distance) - moments.mean;
    moments.spread += __shfl_xor_sync(~0u, moments.spread, distance) +
                      step * step * distance * pixels_of_part(a, part.number) / 2;
    moments.mean += step / 2;
  }
  const int channel = part.first_channel + part.thread;
  if (part.thread < a.layout.channels && channel < a.s.channels && channel % a.layout.pooled == 0)
    moments_at(a, part.image, channel)[part.number] = moments;
}

// A block for each group of each image.
__global__ void __launch_bounds__(kThreads)
    group_affines_kernel(const __grid_constant__ ImageArguments a) {
  __shared__ float2 of_warps[kThreads / 32];
  const Standardization& s = a.s;
  const int width = s.channels / s.groups, image = blockIdx.x / s.groups,
            first = blockIdx.x % s.groups * width;
  const Moments* moments = moments_at(a, image, first);
  wait_for_previous_kernel();
  Tally tally{moments[0].mean};
#pragma unroll 4
  for (int i = threadIdx.x; i < width / a.layout.pooled * a.layout.parts.value(); i += blockDim.x)
    tally.add(moments[i], a.layout.pooled * pixels_of_part(a, a.layout.parts.divide(i).remainder));
  const float2 sums{sum_over_lanes(tally.sum, 32), sum_over_lanes(tally.squares, 32)};
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sums;
  __syncthreads();
  tally.sum = tally.squares = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp)
    tally.sum += of_warps[warp].x, tally.squares += of_warps[warp].y;
  const float count = float(width) * s.x.w;
  const auto factors = s.factors_of(tally.moments(count), count);
  const int end = first + width < s.channels ? first + width : s.x.c;
  for (int channel = first + threadIdx.x; channel < end; channel += blockDim.x)
    affines_at(s, image)[channel] =
        channel < s.channels ? Affine::of_channel(s, channel).after(factors) : Affine{};
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    image_norm_kernel(const __grid_constant__ ImageArguments a) {
  const auto part = Part<false>::of_block(a);
  wait_for_previous_kernel();
  const Affine* affines = affines_at(a.s, part.image) + part.first_channel;
  part.write<T>([&](int i) { return affines[threadIdx.x * kWidth + i]; });
}

template <auto Kernel>
void launch_parts(const Standardization& s, const NormLayout& layout, int bytes,
                  const Queue& queue) {
  const int cluster = layout.is_one_launch ? layout.parts.value() : 1;
  const int blocks = s.x.n * layout.strips.value() * (layout.parts.value() / cluster);
  launch<Kernel>(
      {dim3(blocks, cluster), dim3(layout.channels / kWidth, layout.rows()), bytes, cluster}, queue,
      ImageArguments{s, layout, Sweep::next(blocks)});
}

}  // namespace

void normalize_images(const Standardization& s, const Queue& queue) {
  NormLayout layout(s, queue.device);
  with_float_type(s.type, [&](auto element) {
    using T = decltype(element);
    if (layout.is_whole)
      return launch_parts<whole_norm_kernel<T>>(s, layout,
                                                sizeof(WholeMemory) + layout.staged_bytes, queue);
    if (layout.is_one_launch)
      return launch_parts<cluster_norm_kernel<T>>(
          s, layout, sizeof(ClusterMemory) + layout.staged_bytes, queue);
    launch_parts<part_moments_kernel>(s, layout, sizeof(SumMemory), queue);
    const int moments = layout.parts.value() * (s.channels / s.groups / layout.pooled);
    const int threads = std::min(round_up(ceil_div(moments, 2), 32), kThreads);
    launch<group_affines_kernel>({dim3(s.x.n * s.groups), dim3(threads)}, queue,
                                 ImageArguments{s, layout});
    layout.divide(s.x, std::min(layout.part_pixels, 4 * layout.pass()));
    launch_parts<image_norm_kernel<T>>(s, layout, 0, queue);
  });
}

}  // namespace convpack::cuda
