// A convolution as tiles of a matrix product.
#pragma once

#include "kernels/families/gemm_sm80/tiles.h"
#include "kernels/families/support/ptx.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {

struct GemmArguments {
  Convolution conv;
  PixelIndexer indexer;
  Divisor group_channels, window_columns;  // Depth runs over rows, then columns, then channels.
  Divisor filter_tiles, groups;
  Sweep sweep;
  int group_filters, depth, padded_depth, slices_per_split;
  bool vector_output;
  int weight_bytes, prefetch_bytes;  // In all, and for each block.
};

template <class G>
GemmArguments gemm_arguments(const Convolution& conv, int slices_per_split, int blocks) {
  // More would crowd the input out of L2.
  constexpr int64_t kMostPrefetched = 8 << 20;
  const Image& y = conv.epilogue.y;
  const int filter_tiles = ceil_div(conv.group_filters(), G::kFilters);
  const int64_t elements = int64_t{y.c - 1} * conv.filter_stride + conv.padded_depth();
  const int weight_bytes = conv.epilogue.bytes.weight_zeros != nullptr
                               ? 0
                               : std::min(elements * size_of(conv.type), kMostPrefetched);
  return {conv,
          PixelIndexer(y.h, y.w),
          Divisor(conv.group_channels()),
          Divisor(conv.window.w.size),
          Divisor(filter_tiles),
          Divisor(conv.groups),
          Sweep::next(ceil_div(y.pixels(), G::kPixels)),
          conv.group_filters(),
          conv.depth(),
          conv.padded_depth(),
          slices_per_split,
          conv.has_usual_epilogue() && conv.epilogue.allows_vectors(conv.type) &&
              conv.group_filters() % kRunWidth<typename G::Element> == 0,
          weight_bytes,
          std::max(4096, round_up(ceil_div(weight_bytes, blocks), 128))};
}

// The part of the problem that one block computes at a time.
struct BlockPlace {
  int first_pixel, pixels;
  int first_filter, filters;
  int first_channel;
  int first_slice;
};

template <class G>
__device__ BlockPlace tile_place(const GemmArguments& a, int tile) {
  // Tiles that run together share their pixels, which then come from L2.
  const auto [rest, filter_tile] = a.filter_tiles.divide(tile);
  const auto [pixel_tile, group] = a.groups.divide(rest);
  const int first_pixel = a.sweep(pixel_tile) * G::kPixels;
  const int filter_in_group = filter_tile * G::kFilters;
  return {first_pixel,
          min(G::kPixels, a.conv.epilogue.y.pixels() - first_pixel),
          group * a.group_filters + filter_in_group,
          min(G::kFilters, a.group_filters - filter_in_group),
          group * a.group_channels.value(),
          static_cast<int>(blockIdx.y) * a.slices_per_split};
}

// One thread of each block calls this while the previous kernel still runs. Between them they bring
// the weights and the table from DRAM.
__device__ inline void prefetch_constants(const GemmArguments& a) {
  const int block = blockIdx.x * gridDim.y + blockIdx.y;
  const int64_t first = int64_t{block} * a.prefetch_bytes;
  if (first < a.weight_bytes) {
    prefetch_range_to_l2(static_cast<const char*>(a.conv.weights) + first,
                         min(a.prefetch_bytes, a.weight_bytes - int(first)));
  }
  if (block == 0 && a.vector_output) {
    prefetch_range_to_l2(a.conv.epilogue.table, 2 * sizeof(float) * a.conv.epilogue.y.c);
    if (const int* bias = a.conv.epilogue.bytes.bias)
      prefetch_range_to_l2(bias, sizeof(int) * a.conv.epilogue.y.c);
  }
}

}  // namespace convpack::cuda
