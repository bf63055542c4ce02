// A weight gradient as tiles of a matrix product: y transposed, times the windows of x.
#pragma once

#include "generated/registry.h"
#include "kernels/families/gemm_sm80/arguments.cuh"

namespace convpack::cuda {

struct GradientPlace {
  int column_tile;
  int first_filter, filters;
  int first_channel;
  int first_pixel, end_pixel;
};

// A block's x is its tile, and its y is its split of the pixels.
struct GradientGrid {
  GradientGrid(const Convolution& conv, int column_tiles, int filters, int pixels, int splits)
      : column_tiles(column_tiles),
        filter_tiles(ceil_div(conv.group_filters(), filters)),
        blocks(column_tiles * filter_tiles.value() * conv.groups, splits),
        tile_filters(filters),
        pixels_per_split(ceil_div(ceil_div(conv.epilogue.y.pixels(), pixels), splits) * pixels) {}

  __device__ GradientPlace place(const GemmArguments& a) const {
    const auto [rest, column_tile] = column_tiles.divide(blockIdx.x);
    const auto [group, filter_tile] = filter_tiles.divide(rest);
    const int filter = filter_tile * tile_filters, pixel = blockIdx.y * pixels_per_split;
    return {column_tile,
            group * a.group_filters + filter,
            min(tile_filters, a.group_filters - filter),
            group * a.group_channels.value(),
            pixel,
            pixel + min(pixels_per_split, a.conv.epilogue.y.pixels() - pixel)};
  }

  Divisor column_tiles, filter_tiles;
  dim3 blocks;
  int tile_filters, pixels_per_split;
};

// Of this block's first filter.
template <class Sum>
__device__ Sum* partial_sums(const GemmArguments& a, const GradientPlace& place) {
  return static_cast<Sum*>(const_cast<void*>(a.conv.weights)) +
         (int64_t{blockIdx.y} * a.conv.epilogue.y.c + place.first_filter) * a.depth;
}

}  // namespace convpack::cuda
