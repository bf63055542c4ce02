// A block has 64 queries for each of its warpgroups, and `columns` of their results.
#pragma once

#include "kernels/families/attention/panels.cuh"

namespace convpack::cuda {

struct QueryTiling {
  struct Place {
    int matrix, query_tile, column_tile;
  };

  void divide(const Attention& a) {
    query_tiles = Divisor(ceil_div(a.queries, warpgroups * kPanelRows));
    column_tiles = Divisor(ceil_div(a.columns, columns));
    blocks = a.stack.count * query_tiles.value() * column_tiles.value();
  }

  // Blocks that run together share their keys, which then come from L2.
  __device__ Place place_of(int block) const {
    const auto [rest, query_tile] = query_tiles.divide(block);
    const auto [matrix, column_tile] = column_tiles.divide(rest);
    return {matrix, query_tile, column_tile};
  }

  int columns, warpgroups, blocks;
  Divisor query_tiles, column_tiles;
};

}  // namespace convpack::cuda
