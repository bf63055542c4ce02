// Depthwise convolution that rolls down the rows, with its sums in registers. The 1x1 layer before
// it hands its results over in registers too, and the one after it takes them from shared memory.
#pragma once

#include "kernels/families/depthwise/rolling_stages.cuh"
#include "kernels/families/depthwise/windows.h"
#include "kernels/families/support/launch.cuh"

namespace convpack::cuda {

// A bit for each of a piece's columns that the image has.
__device__ inline uint32_t columns_inside(int first, int width) {
  const auto below = [](int column) { return (1u << min(max(column, 0), 31)) - 1; };
  return below(width - first) & ~below(-first);
}

template <class T, int Size, int Stride, int Strip>
__global__ void __launch_bounds__(32 * RollingLayout::kMaxWarps,
                                  resident_rolling_warps(Size) / RollingLayout::kMaxWarps)
    rolling_depthwise_kernel(const __grid_constant__ RollingArguments a) {
  using Filter = RollingFilter<T, Size, Stride, Strip>;
  constexpr int kColumns = Filter::kColumns, kChunk = RollingLayout::kChunkChannels;
  extern __shared__ __align__(16) char shared[];
  const RollingLayout& layout = a.layout;
  const Image &y = a.conv.epilogue.y, &means = a.conv.partial_means;
  const auto [quad, group] = a.chunk_groups.divide(blockIdx.x);
  const int first_piece = RollingLayout::kPieces * a.sweep(quad);
  const int first_channel = group * layout.block_chunks * kChunk;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const Piece piece(a, first_piece + lane % 4);
  const uint32_t inside = columns_inside(piece.origin.w, a.conv.x.w);
  const PieceProjection<T, Strip> projection(a, shared);

  wait_for_weights(a.conv.has_constant_weights);
  if (layout.expands) load_expansion<T>(a, shared_address(shared), first_channel);
  if (layout.projects) projection.load_filters();
  wait_for_previous_kernel();
  load_lines<T, kColumns>(a, shared_address(shared), first_piece,
                          layout.expands ? 0 : first_channel);

  // A block has no more warps than chunks, so all of them reach the barrier.
#pragma unroll 1
  for (int chunk = warp; chunk < layout.block_chunks; chunk += blockDim.x / 32) {
    const int channel = first_channel + chunk * kChunk + lane / 4 * 2;
    const bool has_channel = channel < a.conv.groups;
    Filter filter(a, has_channel ? channel : 0);
    const RowExpansion<T, kColumns> expansion(a, shared_address(shared), chunk,
                                              has_channel ? channel : 0);
    if (chunk == warp) wait_for_copies<0>(), __syncthreads();
    if (first_channel + chunk * kChunk >= a.conv.groups) break;

    float totals[2] = {};
    const auto take = [&](float (&values)[2 * Strip], int row) {
      const Pixel first{piece.corner.n, piece.corner.h + row, piece.corner.w};
      if (layout.projects) {
        a.depthwise.activation.template apply<T>(values);
        if (has_channel) projection.put(values, row, channel);
      } else if (has_channel && first.h < y.h) {
        a.conv.epilogue.template finish_strip<T, 2>(values, first, channel);
        if (means.data == nullptr) return;
#pragma unroll
        for (int i = 0; i < 2 * Strip; ++i) {
          if (i / 2 < y.w - first.w) totals[i % 2] += values[i];
        }
      }
    };
#pragma unroll 1
    for (int row = 0; row < layout.input_rows; ++row) {
      float x[2 * kColumns];
      __syncwarp();
      if (layout.expands) {
        expansion.compute(x, row, in_range(piece.origin.h + row, a.conv.x.h) ? inside : 0);
      } else {
        read_row<T, kColumns>(x, shared + row * layout.row_pitch, chunk);
      }
      filter.add_row(x, row, take);
    }
    if (means.data != nullptr && has_channel && piece.corner.h < y.h) {
      const float share = __fdividef(means.h * means.w, y.h * y.w);
      *reinterpret_cast<uint32_t*>(means.at<T>(piece.index, channel)) =
          narrowed<T>(totals[0] * share, totals[1] * share);
    }
  }
  if (!layout.projects) return;
  __syncthreads();
  projection.finish(first_piece, warp);
}

template <class T, int Size, int Stride>
void launch_rolling_window(const LaunchShape& shape, const RollingArguments& a,
                           const Queue& queue) {
  a.layout.strip == 7 ? launch<rolling_depthwise_kernel<T, Size, Stride, 7>>(shape, queue, a)
                      : launch<rolling_depthwise_kernel<T, Size, Stride, 8>>(shape, queue, a);
}

template <class T>
void launch_rolling_depthwise(const ConvPlan& plan, const Convolution& conv, const Queue& queue) {
  const RollingLayout layout(plan, conv, queue.device);
  const int quads = ceil_div(layout.pieces, RollingLayout::kPieces);
  const RollingArguments a{conv,
                           conv.block(),
                           conv.depthwise_layer(),
                           layout,
                           PixelIndexer(layout.down, layout.across),
                           Sweep::next(quads),
                           Divisor(layout.chunk_groups),
                           Divisor(layout.runs),
                           Divisor(2 * layout.chunks)};
  const LaunchShape shape{dim3(quads * layout.chunk_groups), dim3(32 * plan.splits), layout.bytes};
  with_small_window(conv.window, [&](auto size, auto stride) {
    launch_rolling_window<T, decltype(size)::value, decltype(stride)::value>(shape, a, queue);
  });
}

}  // namespace convpack::cuda
