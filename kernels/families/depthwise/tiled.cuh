// Depthwise convolution from a patch in shared memory. The 1x1 layer before it can compute that
// patch, and the one after it can take its results, so that the wide tensors never reach memory.
#pragma once

#include "kernels/families/depthwise/stages.cuh"
#include "kernels/families/depthwise/windows.h"
#include "kernels/families/support/launch.cuh"

namespace convpack::cuda {

template <class T, int Size>
constexpr bool kCanMerge = Size < 7 && !kIsByte<T>;

template <class T, int Size, int Stride, int Strip, bool Projects>
__global__ void __launch_bounds__(kMaxTiledThreads, resident_tiled_blocks(Size, Projects))
    tiled_depthwise_kernel(const __grid_constant__ TiledArguments a) {
  extern __shared__ __align__(16) char shared[];
  const TiledLayout& layout = a.layout;
  const auto [tile, group] = Projects ? Divisor::Result{int(blockIdx.x), int(blockIdx.y)}
                                      : a.chunk_groups.divide(blockIdx.x);
  const Pixel index = a.tile_indexer(a.sweep(tile));
  const Pixel corner{index.n, index.h * a.rows.value(), index.w * a.width};
  const Pixel origin = a.conv.window.origin(corner);
  const int first_channel = group * layout.chunks_per_block * kChunkChannels;
  const int end_channel =
      min(a.conv.groups, first_channel + layout.chunks_per_block * kChunkChannels);
  const bool expands = kCanMerge<T, Size> && layout.expands;
  char* results = shared + layout.results_at;

  using Half = std::conditional_t<kIsByte<T>, __half, T>;  // For bytes, these go unused.
  const Expansion<Half> expansion(a, shared, origin);
  Projection<Half> projection;
  if (expands) expansion.clear_padding();
  wait_for_weights(a.conv.has_constant_weights);
  if (expands) expansion.load_filters(first_channel);
  wait_for_previous_kernel();
  if (expands) expansion.load_inputs();

#pragma unroll 1
  for (int chunk = first_channel; chunk < end_channel; chunk += kChunkChannels) {
    if (!expands) load_patch<T>(a, shared, origin, chunk);
    const StripFilter<T, Size, Stride, Strip> filter(a, chunk);
    expands ? expansion.fill_patch(chunk) : wait_for_copies<0>();
    __syncthreads();
    if (expands && chunk + kChunkChannels < end_channel)
      expansion.load_filters(chunk + kChunkChannels);

    if constexpr (Projects) {
      filter.for_each_strip(shared, corner, [&](float (&values)[2 * Strip], int strip, Pixel) {
        a.depthwise.activation.template apply<T>(values);
        auto* pairs = reinterpret_cast<uint32_t*>(results + strip * Strip * kChunkBytes);
#pragma unroll
        for (int i = 0; i < Strip; ++i) {
          pairs[i * kChunkBytes / 4 + threadIdx.x % 16] =
              narrowed<T>(values[2 * i], values[2 * i + 1]);
        }
      });
      projection.add_chunk(a, results, chunk);
    } else if (filter.channel() < end_channel) {
      filter.for_each_strip(shared, corner, [&](float (&values)[2 * Strip], int, Pixel first) {
        a.conv.epilogue.finish_strip<T, 2>(values, first, filter.channel());
      });
    }
  }
  if constexpr (Projects) {
    const bool is_finisher = gridDim.y == 1 || projection.add_cluster_sums(shared);
    if (is_finisher) projection.template finish<Strip>(a, corner);
    if (gridDim.y > 1) leave_cluster();
  }
}

template <class T, int Size, int Stride>
void launch_tiled_window(const DepthwiseTile& tile, const LaunchShape& shape,
                         const TiledArguments& a, const Queue& queue) {
  if constexpr (kCanMerge<T, Size>) {
    if (a.layout.projects) {
      return tile.strip == 7
                 ? launch<tiled_depthwise_kernel<T, Size, Stride, 7, true>>(shape, queue, a)
                 : launch<tiled_depthwise_kernel<T, Size, Stride, 4, true>>(shape, queue, a);
    }
  }
  tile.strip == 7 ? launch<tiled_depthwise_kernel<T, Size, Stride, 7, false>>(shape, queue, a)
                  : launch<tiled_depthwise_kernel<T, Size, Stride, 4, false>>(shape, queue, a);
}

template <class T>
void launch_tiled_depthwise(const ConvPlan& plan, const Convolution& conv, const Queue& queue) {
  const DepthwiseTile& tile = kDepthwiseTiles[plan.tile];
  const TiledLayout layout(plan, conv, queue.device);
  const int tiles = conv.epilogue.y.n * layout.tile_rows * layout.tile_columns;
  const TiledArguments a{conv,
                         conv.block(),
                         conv.depthwise_layer(),
                         layout,
                         PixelIndexer(layout.tile_rows, layout.tile_columns),
                         Sweep::next(tiles),
                         Divisor(layout.chunk_groups),
                         Divisor(tile.rows),
                         Divisor(layout.patch_width),
                         Divisor(std::max(1, 2 * layout.steps)),
                         tile.rows * tile.strips,
                         tile.width()};
  const int cluster = layout.projects ? layout.chunk_groups : 1;
  const LaunchShape shape{dim3(tiles * (layout.chunk_groups / cluster), cluster),
                          dim3(tile.threads), layout.bytes, cluster};
  if (conv.window.w.size == 7) return launch_tiled_window<T, 7, 1>(tile, shape, a, queue);
  with_small_window(conv.window, [&](auto size, auto stride) {
    launch_tiled_window<T, decltype(size)::value, decltype(stride)::value>(tile, shape, a, queue);
  });
}

}  // namespace convpack::cuda
