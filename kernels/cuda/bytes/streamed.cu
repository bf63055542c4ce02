// A shallow 8-bit layer spends its time on the epilogue, and not on products. Here each warp works
// alone, from global memory to registers and back, so that many warps hide each other's latency. A
// block's filters stay in shared memory. Any order of the depth gives the same sums, so a lane
// takes 8 adjacent bytes as its share of a step.
#include "kernels/cuda/bytes/streamed.h"

#include "kernels/cuda/support/filter_order.cuh"
#include "kernels/cuda/support/launch.cuh"
#include "kernels/cuda/support/sweep.h"

namespace convpack::cuda {
namespace {

using Layout = StreamLayout;
constexpr int kRows = 4;  // Of a warp's pixels, that a lane has sums of.

struct StreamArguments {
  Convolution conv;
  Layout layout;
  PixelIndexer indexer;
  Divisor window_columns;
  Sweep sweep;
  int depth, padded_depth, pixels;
  int x_pitch;  // Or 0, if the pixels that are read lie at uneven distances.
  int y_pitch, residual_pitch;
};

// A group has its integer biases, each pair twice, as the tensor cores take them; its scales; its
// biases; and then its filters, by step, by 16 filters, by lane, by 8 filters.
__device__ void load_groups(const StreamArguments& a, char* groups, int first_filter) {
  const Epilogue& epilogue = a.conv.epilogue;
  const int i = threadIdx.x, lane = i / 2 % 32;
  const int own_filter = filter_of_column(i / 64 * 16 + i % 2 * 8 + lane / 4);
  const float* row = i < 32 ? reinterpret_cast<const float*>(epilogue.bytes.bias)
                            : epilogue.table + (i >= 48) * epilogue.y.c;
  const int column = i < 32 ? filter_of_column(i / 2 * 2) : i % 16 * 2;
  for (int group = 0; group < a.layout.groups; ++group, first_filter += Layout::kFilters) {
    const uint32_t target = shared_address(groups) + group * a.layout.group_bytes + 8 * i;
    if (i < Layout::kTableBytes / 8)
      copy_global_to_shared<8>(target, row + first_filter + column,
                               first_filter + column < epilogue.y.c);
    const int filter = first_filter + own_filter;
    for (int step = 0; step < a.layout.steps; ++step) {
      const int depth = step * kStepBytes + lane % 4 * 8;
      copy_global_to_shared<8>(
          target + Layout::kTableBytes + step * Layout::kFilters * kStepBytes,
          static_cast<const char*>(a.conv.weights) + filter * a.conv.filter_stride + depth,
          filter < epilogue.y.c && depth < a.padded_depth);
    }
  }
  commit_copies();
}

// Each tap's offset, and its bits among those of the rows and the columns that exist.
__device__ void list_taps(const StreamArguments& a, int2* taps) {
  if (threadIdx.x >= Layout::kTapBytes / sizeof(int2)) return;
  const auto [row, column] = a.window_columns.divide(threadIdx.x);
  taps[threadIdx.x] = row < a.conv.window.h.size
                          ? int2{a.conv.x.offset({0, row, column}), 1 << row | 1 << 16 << column}
                          : int2{0, 1 << 15};
}

__device__ uint32_t bits_inside(int origin, int size) {
  const auto below = [](int end) { return (1u << min(max(end, 0), 15)) - 1; };
  return below(size - origin) & ~below(-origin);
}

template <int Steps>
struct Fragments {
  __device__ void put(int step, int row, uint32_t first, uint32_t second) {
    words[step][row / 2][row % 2] = first, words[step][row / 2][row % 2 + 2] = second;
  }

  uint32_t words[Steps][kRows / 2][4];
};

template <int Steps>
__device__ void load_pixels(Fragments<Steps>& fragments, const StreamArguments& a, int first) {
  const int depth = threadIdx.x % 4 * 8;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const int pixel = min(first + 8 * row, a.pixels - 1);
    const int offset =
        a.x_pitch > 0 ? pixel * a.x_pitch : a.conv.x.offset(a.conv.window.origin(a.indexer(pixel)));
    const auto* source =
        reinterpret_cast<const uint2*>(static_cast<const char*>(a.conv.x.data) + offset + depth);
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      const uint2 words = step * kStepBytes + depth < a.depth ? source[4 * step] : uint2{};
      fragments.put(step, row, words.x, words.y);
    }
  }
}

template <int Steps>
__device__ void load_taps(Fragments<Steps>& fragments, const StreamArguments& a, int first,
                          const int4* taps) {
  const Image& x = a.conv.x;
  const uint32_t padding = 0x01010101u * uint8_t(a.conv.epilogue.bytes.x_zero_point);
  const char* starts[kRows];
  uint32_t missing[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const Pixel origin = a.conv.window.origin(a.indexer(min(first + 8 * row, a.pixels - 1)));
    starts[row] = x.at<const char>(origin, 0);
    missing[row] = ~(bits_inside(origin.h, x.h) | bits_inside(origin.w, x.w) << 16);
  }
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    const int4 two = taps[4 * step + threadIdx.x % 4];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const auto read = [&](int offset, uint32_t bits) {
        return missing[row] & bits ? padding
                                   : *reinterpret_cast<const uint32_t*>(starts[row] + offset);
      };
      fragments.put(step, row, read(two.x, two.y), read(two.z, two.w));
    }
  }
}

// A lane for each pixel.
template <bool Taps>
__device__ void prefetch_tile(const StreamArguments& a, int tile, int first_filter) {
  const int pixel = min(a.sweep(tile) * Layout::kThreads + int(threadIdx.x), a.pixels - 1);
  const Epilogue& epilogue = a.conv.epilogue;
  if (!Taps && a.x_pitch > 0) {
    for (int byte = 0; byte < a.depth; byte += 64)
      prefetch_to_l2(static_cast<const char*>(a.conv.x.data) + pixel * a.x_pitch + byte);
  }
  if (epilogue.residual_place == Residual::kNone) return;
  const int end = min(epilogue.y.c, first_filter + a.layout.groups * Layout::kFilters);
  for (int filter = first_filter; filter < end; filter += 64)
    prefetch_to_l2(static_cast<const char*>(epilogue.residual.data) + pixel * a.residual_pitch +
                   filter);
}

template <class T, int Steps>
__device__ void compute_group(const StreamArguments& a, const Fragments<Steps>& pixels,
                              const char* group, int first_pixel, int filter) {
  using Sums = WarpSums<Layout::kPixels, Layout::kFilters, int>;
  const Epilogue& epilogue = a.conv.epilogue;
  const int lane = threadIdx.x % 32, rows = filter < epilogue.y.c ? a.pixels - first_pixel : 0;
  const bool has_residual = epilogue.residual_place != Residual::kNone;
  uint2 addends[kRows] = {};
  if (has_residual) {
    const char* source =
        static_cast<const char*>(epilogue.residual.data) + first_pixel * a.residual_pitch + filter;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (8 * row < rows)
        addends[row] = *reinterpret_cast<const uint2*>(source + 8 * row * a.residual_pitch);
    }
  }

  Sums sums;
#pragma unroll
  for (int j = 0; j < Sums::kColumnTiles; ++j) {
    const int4 bias = reinterpret_cast<const int4*>(group)[4 * j + lane % 4];
#pragma unroll
    for (auto& row : sums.tile)
      row[j][0] = bias.x, row[j][1] = bias.y, row[j][2] = bias.z, row[j][3] = bias.w;
  }
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    if (step > Steps / 2 && step >= a.layout.steps) break;
#pragma unroll
    for (int j = 0; j < Sums::kColumnTiles; j += 2) {
      const uint4 words =
          reinterpret_cast<const uint4*>(group + Layout::kTableBytes)[64 * step + 16 * j + lane];
      uint32_t filters[] = {words.x, words.y, words.z, words.w};
      multiply_by_sixteen<T>(sums, j, pixels.words[step], filters);
    }
  }

  const float* table =
      reinterpret_cast<const float*>(group + Layout::kTableBytes / 2) + first_filter_of_lane();
  const auto scale = Run<float, 8>::load(table),
             bias = Run<float, 8>::load(table + Layout::kFilters);
  float values[8 * kRows];
  gather_runs(values, sums);
#pragma unroll
  for (int i = 0; i < 8 * kRows; ++i) values[i] = values[i] * scale[i % 8] + bias[i % 8];
  epilogue.bytes.round_inner(values);
  if (has_residual) {
#pragma unroll
    for (int i = 0; i < 8 * kRows; ++i)
      values[i] += epilogue.bytes.addend(i % 8 < 4 ? addends[i / 8].x : addends[i / 8].y, i % 4);
  }
  epilogue.activation.apply(values);
  uint32_t words[2 * kRows];
  epilogue.bytes.pack(words, values);
  char* target = static_cast<char*>(epilogue.y.data) + first_pixel * a.y_pitch + filter;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (8 * row < rows)
      *reinterpret_cast<uint2*>(target + 8 * row * a.y_pitch) = {words[2 * row],
                                                                 words[2 * row + 1]};
  }
}

// The depth has more than half of `Steps`.
template <class T, int Steps, bool Taps>
__global__ void __launch_bounds__(Layout::kThreads, Layout::resident_blocks(Steps))
    streamed_kernel(const __grid_constant__ StreamArguments a) {
  extern __shared__ __align__(16) char shared[];
  const int first_filter = blockIdx.x * a.layout.groups * Layout::kFilters;
  const int end_filter =
      min(a.conv.epilogue.y.c, first_filter + a.layout.groups * Layout::kFilters);
  if constexpr (Taps) {
    list_taps(a, reinterpret_cast<int2*>(shared));
    __syncthreads();
  }
  if (blockIdx.y == 0 && threadIdx.x == 0 && a.conv.filter_stride == a.padded_depth &&
      is_aligned(a.conv.weights, kVectorBytes)) {
    prefetch_range_to_l2(static_cast<const char*>(a.conv.weights) + first_filter * a.padded_depth,
                         (end_filter - first_filter) * a.padded_depth);
  }
  wait_for_previous_kernel();
  load_groups(a, shared + Layout::kTapBytes, first_filter);

#pragma unroll 1
  for (int tile = blockIdx.y; tile < a.layout.tiles; tile += gridDim.y) {
    const int first = a.sweep(tile) * Layout::kThreads + threadIdx.x / 32 * Layout::kPixels +
                      threadIdx.x % 32 / 4;
    Fragments<Steps> pixels;
    if constexpr (Taps) {
      load_taps(pixels, a, first, reinterpret_cast<const int4*>(shared));
    } else {
      load_pixels(pixels, a, first);
    }
    if (tile + gridDim.y < a.layout.tiles) prefetch_tile<Taps>(a, tile + gridDim.y, first_filter);
    if (tile == blockIdx.y) {
      wait_for_copies<0>();
      __syncthreads();
    }
    const char* group = shared + Layout::kTapBytes;
#pragma unroll 1
    for (int filter = first_filter; filter < end_filter;
         filter += Layout::kFilters, group += a.layout.group_bytes)
      compute_group<T>(a, pixels, group, first, filter + first_filter_of_lane());
  }
}

template <class T, bool Taps, int Steps = 1>
void launch_instance(const StreamArguments& a, const Queue& queue) {
  if constexpr (Steps < Layout::kMaxSteps) {
    if (a.layout.steps > Steps) return launch_instance<T, Taps, 2 * Steps>(a, queue);
  }
  launch<streamed_kernel<T, Steps, Taps>>(
      {dim3(a.layout.filter_blocks, a.layout.pixel_blocks), dim3(Layout::kThreads), a.layout.bytes},
      queue, a);
}

}  // namespace

void launch_streamed(const ConvPlan& plan, const Convolution& conv, const Queue& queue) {
  const Image &x = conv.x, &y = conv.epilogue.y;
  const Layout layout(plan, conv, queue.device);
  const StreamArguments a{conv,
                          layout,
                          PixelIndexer(y.h, y.w),
                          Divisor(conv.window.w.size),
                          Sweep::next(layout.tiles),
                          conv.depth(),
                          conv.padded_depth(),
                          y.pixels(),
                          is_matrix(x) && x.pixels() == y.pixels() ? pixel_pitch(x) : 0,
                          pixel_pitch(y),
                          pixel_pitch(conv.epilogue.residual)};
  with_byte_type(conv.type, [&](auto element) {
    using T = decltype(element);
    streams_taps(conv) ? launch_instance<T, true>(a, queue) : launch_instance<T, false>(a, queue);
  });
}

}  // namespace convpack::cuda
