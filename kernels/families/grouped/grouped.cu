// Narrow groups, as in ResNeXt and RegNet. One group would leave most of a GEMM's tile empty, and
// would load each pixel once for each tap. So a block copies a patch of several groups' channels to
// shared memory once, and each eight filters read their own group's operands from that.
#include "kernels/families/grouped/grouped.h"

#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/staged_tile.cuh"
#include "kernels/families/support/sweep.h"
#include "kernels/families/support/tensor_core.cuh"

namespace convpack::cuda {
namespace {

constexpr int kPixels = GroupedLayout::kPixels, kFilters = GroupedLayout::kFilters,
              kThreads = kPixels;
using Sums = WarpSums<32, kFilters>;

struct GroupedArguments {
  Convolution conv;
  GroupedLayout layout;
  PixelIndexer tile_indexer, patch_indexer;  // The second's columns are a pixel's runs.
  Sweep sweep;
  Divisor filter_tiles, width, group_filters, group_runs, filter_runs, window_columns;
  int depth_runs;
  bool vector_output;
};

__device__ void list_offsets(const GroupedArguments& a, int* offsets) {
  for (int i = threadIdx.x; i < 2 * a.layout.steps; i += kThreads) {
    // The padding of the depth meets zero weights, so any run of the window will do.
    const auto [tap, run] = a.group_runs.divide(min(i, a.depth_runs - 1));
    const auto [row, column] = a.window_columns.divide(tap);
    const Pixel step = a.conv.window.tap({}, row, column);
    offsets[i] =
        (step.h * a.layout.patch_width + step.w) * a.layout.pixel_pitch + run * kVectorBytes;
  }
}

template <class T>
__device__ void load_patch(const GroupedArguments& a, uint32_t shared, Pixel origin,
                           int first_channel) {
  const GroupedLayout& layout = a.layout;
  const Image& x = a.conv.x;
#pragma unroll 2
  for (int i = threadIdx.x; i < layout.patch_height * layout.patch_width * layout.runs;
       i += kThreads) {
    const auto [row, column, run] = a.patch_indexer(i);
    const Pixel source{origin.n, origin.h + row, origin.w + column};
    const int channel = first_channel + 8 * run;
    copy_global_to_shared<kVectorBytes>(
        shared + layout.patch_at + (row * layout.patch_width + column) * layout.pixel_pitch +
            run * kVectorBytes,
        x.at<const T>(source, channel), channel < x.c && x.contains(source.h, source.w));
  }
  commit_copies();
}

template <class T>
__device__ void load_filters(const GroupedArguments& a, uint32_t shared, int first_filter) {
  const GroupedLayout& layout = a.layout;
#pragma unroll 2
  for (int i = threadIdx.x; i < kFilters * 2 * layout.steps; i += kThreads) {
    const auto [row, run] = a.filter_runs.divide(i);
    const int filter = first_filter + row;
    copy_global_to_shared<kVectorBytes, Fetch::kViaL1>(
        shared + row * layout.filter_pitch + run * kVectorBytes,
        static_cast<const T*>(a.conv.weights) + filter * a.conv.filter_stride + 8 * run,
        filter < a.conv.epilogue.y.c && run < a.depth_runs);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 5)
    grouped_kernel(const __grid_constant__ GroupedArguments a) {
  extern __shared__ __align__(16) char shared[];
  const GroupedLayout& layout = a.layout;
  const Window& window = a.conv.window;
  const Image& y = a.conv.epilogue.y;
  const auto [tile, filter_tile] = a.filter_tiles.divide(blockIdx.x);
  const Pixel index = a.tile_indexer(a.sweep(tile));
  const Pixel corner{index.n, index.h * layout.height, index.w * layout.width};
  const int first_filter = filter_tile * kFilters,
            first_group = a.group_filters.divide(first_filter).quotient;
  const int lane = threadIdx.x % 32, first_row = threadIdx.x - lane;
  const int pixels = min(layout.height, y.h - corner.h) * layout.width;

  uint32_t windows[Sums::kRowTiles];
#pragma unroll
  for (int i = 0; i < Sums::kRowTiles; ++i) {
    const auto [row, column] = a.width.divide(min(first_row + 16 * i + lane % 16, pixels - 1));
    windows[i] = shared_address(shared) + layout.patch_at +
                 (row * window.h.stride * layout.patch_width + column * window.w.stride) *
                     layout.pixel_pitch;
  }
  int group_offsets[Sums::kColumnTiles];
#pragma unroll
  for (int j = 0; j < Sums::kColumnTiles; ++j) {
    const int group = a.group_filters.divide(first_filter + 8 * j).quotient;
    group_offsets[j] = (group - first_group) * a.group_runs.value() * kVectorBytes;
  }
  int* offsets = reinterpret_cast<int*>(shared + layout.offsets_at);
  list_offsets(a, offsets);
  wait_for_weights(a.conv.has_constant_weights);
  load_filters<T>(a, shared_address(shared), first_filter);
  wait_for_previous_kernel();
  load_patch<T>(a, shared_address(shared), window.origin(corner),
                first_group * a.group_runs.value() * 8);
  wait_for_copies<0>();
  __syncthreads();

  Sums sums;
  const uint32_t filters =
      shared_address(shared) + (lane / 16 * 8 + lane % 8) * layout.filter_pitch + lane / 8 % 2 * 16;
#pragma unroll 2
  for (int step = 0; step < (first_row < pixels ? layout.steps : 0); ++step) {
    const int offset = offsets[2 * step + lane / 16];
    uint32_t x[Sums::kRowTiles][4], weights[4];
#pragma unroll
    for (int j = 0; j < Sums::kColumnTiles; ++j) {
      if (j % 2 == 0)
        load_fragments(weights, filters + 8 * j * layout.filter_pitch + step * kStepBytes);
#pragma unroll
      for (int i = 0; i < Sums::kRowTiles; ++i) {
        if (j == 0 || group_offsets[j] != group_offsets[j - 1])
          load_fragments(x[i], windows[i] + offset + group_offsets[j]);
        multiply_add<T>(sums.tile[i][j], x[i], weights[j % 2 * 2], weights[j % 2 * 2 + 1]);
      }
    }
  }
  __syncthreads();

  const StagedTile<kPixels, kFilters, kThreads> staged(shared);
  staged.put(sums, first_row, 0);
  __syncthreads();
  staged.finish<T>(a.conv.epilogue, a.vector_output,
                   {0, pixels, min(kFilters, y.c - first_filter), first_filter}, [&](int row) {
                     const auto [down, across] = a.width.divide(row);
                     return Pixel{corner.n, corner.h + down, corner.w + across};
                   });
}

}  // namespace

void launch_grouped(const Convolution& conv, const Queue& queue) {
  const Image& y = conv.epilogue.y;
  const GroupedLayout layout(conv);
  const int down = ceil_div(y.h, layout.height), across = ceil_div(y.w, layout.width);
  const int tiles = y.n * down * across, filter_tiles = ceil_div(y.c, kFilters);
  const GroupedArguments a{conv,
                           layout,
                           PixelIndexer(down, across),
                           PixelIndexer(layout.patch_width, layout.runs),
                           Sweep::next(tiles),
                           Divisor(filter_tiles),
                           Divisor(layout.width),
                           Divisor(conv.group_filters()),
                           Divisor(conv.group_channels() / 8),
                           Divisor(2 * layout.steps),
                           Divisor(conv.window.w.size),
                           conv.depth() / 8,
                           conv.epilogue.allows_vectors(conv.type)};
  with_half_type(conv.type, [&](auto element) {
    launch<grouped_kernel<decltype(element)>>(
        {dim3(tiles * filter_tiles), dim3(kThreads), static_cast<int>(layout.bytes)}, queue, a);
  });
}

}  // namespace convpack::cuda
