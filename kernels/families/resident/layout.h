// How a convolution maps to the kernel that keeps its filters in shared memory.
#pragma once

#include "kernels/families/gemm_sm90/layout.h"

namespace convpack::cuda {

struct ResidentTile {
  static constexpr int kFilters = 64, kColumns = 8;

  // As many as the registers allow.
  static constexpr int warpgroups(int pixels) { return pixels > 64 ? 4 : 6; }

  int pixels;
  bool has_halo;  // Then they are a rectangle of kColumns, which is loaded once for all taps.
};

// Stored engines hold these positions.
constexpr ResidentTile kResidentTiles[] = {{64, false}, {128, false}, {64, true}, {128, true}};

// Shared memory holds each warpgroup's stages and patches, the filters, the lookup and the
// barriers.
struct ResidentLayout {
  static constexpr int kMaxPasses = 4, kMaxSteps = 72, kMaxStages = 2;
  static constexpr int kBarriers = kMaxStages + 2;  // Of a warpgroup. Two are for its residuals.

  // Where a step starts, within a pass's filters and within a stage.
  struct Step {
    uint32_t filters, pixels;
  };

  ResidentLayout(const ConvPlan& plan, const Convolution& conv, const Device& device);

  Step step_at(int step, const Window& window) const;

  bool fits;
  ResidentTile tile;
  int passes;  // Over a tile, each with kFilters.

  // A stage has a box for each slice of the channels of each tap. With a halo, taps that lie whole
  // strides apart share theirs.
  int slice_bytes, slices, steps_per_tap, steps;
  int box_rows, box_columns, box_bytes, boxes, stage_bytes;
  int pass_bytes, patch_bytes, patches;

  int tiles_down, tiles_across, tiles, filter_blocks, pixel_blocks;
  int warpgroups, stages;
  int patches_at, filters_at, lookup_at, barriers_at, bytes;
};

bool suits_resident(const Convolution& conv, const Device& device);

void launch_resident(const ConvPlan& plan, const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
