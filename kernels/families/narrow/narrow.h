// How a convolution of few channels maps to the narrow kernel.
#pragma once

#include "kernels/families/support/sizes.h"
#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

struct NarrowTile {
  int rows, columns;
};

// By ConvPlan::tile. Stored engines hold positions in this list.
constexpr NarrowTile kNarrowTiles[] = {{8, 8}, {8, 16}, {16, 16}, {16, 32}};

// Shared memory holds the filters, each run of depth's offset into the patch, and the patch. Its
// columns that are a stride apart are adjacent there.
struct NarrowLayout {
  // A warp has a square of pixels, and so many of the filters.
  static constexpr int kSide = 8, kFilters = 32;
  static constexpr int kMaxWarps = 8, kResidentWarps = 16;

  NarrowLayout(const ConvPlan& plan, const Convolution& conv, const Device& device);

  bool fits;
  int squares, filter_groups, warps;  // Of a block.
  int down, across, tiles, resident_blocks;
  int patch_height, patch_width, phase_width, runs, steps;
  int filter_pitch, pixel_pitch, row_pitch;
  int offsets_at, patch_at, bytes;
};

bool suits_narrow(const Convolution& conv, const Queue& queue);

void launch_narrow(const ConvPlan& plan, const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
