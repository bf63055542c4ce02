// How a convolution maps to the halo kernel: its tiles, its blocks and their shared memory.
#pragma once

#include "kernels/families/gemm_sm90/layout.h"

namespace convpack::cuda {

// Whether the copy engine can read patches of x, and write those of y.
bool suits_halo(const Convolution& conv);

// Shared memory holds the stages of x, the slots of the filters, and what the epilogue needs.
struct HaloLayout {
  static constexpr int kMaxSlots = 64;

  HaloLayout(const WarpgroupHaloTile& tile, const Convolution& conv, const Device& device);

  bool fits;
  int rows, columns;  // Of a tile with its halo.
  int slices, steps;  // Of the channels, for one tap.
  int filter_tiles, tiles_across, tiles_down, tiles, blocks;

  // A slot holds one slice of one tap. If all have one, the filters are loaded only once.
  int stages, stage_bytes, slots;
  bool keeps_filters;
  int warp_patches;
  int slots_at, patches_at, table_at, barriers_at, bytes;
  int inbox_at = 0;  // Blocks never share a tile.
};

}  // namespace convpack::cuda
