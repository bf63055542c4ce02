// How an 8-bit convolution maps to the kernel that keeps its filters in shared memory.
#pragma once

#include "kernels/families/gemm_sm90/layout.h"

namespace convpack::cuda {

struct ResidentTile {
  static constexpr int kPixels = 64, kSide = 8;

  // As many as the registers allow.
  static constexpr int warpgroups(int filters) { return filters > 64 ? 4 : 6; }

  int filters;    // Of a group, which one product takes.
  bool has_halo;  // Then the pixels are a square, which is loaded once for all taps.
};

// Stored engines hold these positions.
constexpr ResidentTile kResidentTiles[] = {{32, false}, {64, false}, {128, false},
                                           {32, true},  {64, true},  {128, true}};

// Shared memory holds each warpgroup's stages, the filters, their tables and the barriers.
struct ResidentLayout {
  static constexpr int kMaxGroups = 4, kMaxSteps = 48, kMaxStages = 4;

  ResidentLayout(const ConvPlan& plan, const Convolution& conv, const Device& device);

  // Where a step's pixels start within a stage.
  int step_at(int step, const Window& window) const;

  bool fits;
  ResidentTile tile;
  int groups;

  // A stage has a box for each slice of the channels, and without a halo for each tap too.
  int slice_bytes, slices, steps_per_tap, steps;
  int box_rows, box_columns, box_bytes, boxes, stage_bytes;

  int tiles_down, tiles_across, tiles, filter_blocks, pixel_blocks;
  int warpgroups, stages;
  int table_rows;  // The scales, the biases, and the integer biases of each overhang.
  int filters_at, lookup_at, tables_at, barriers_at, bytes;
};

bool suits_resident(const Convolution& conv, const Device& device);

void launch_resident(const ConvPlan& plan, const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
