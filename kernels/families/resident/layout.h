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

// The convolution itself, and those that are Chained to it.
enum ResidentLayer { kOwnLayer, kNextLayer, kShortcutLayer, kResidentLayers };

// A block's filters of one layer. Each pass over a tile takes ResidentTile::kFilters of them.
struct ResidentFilters {
  ResidentFilters() = default;
  ResidentFilters(const Convolution& conv, int slice_bytes, int passes);

  int bytes() const { return passes * pass_bytes; }

  int count = 0;  // In a group.
  int taps = 0, slice_bytes = 0, slices = 0, steps_per_tap = 0, first_step = 0, steps = 0;
  int passes = 0, pass_bytes = 0;
  int at = 0, lookup_at = 0;
};

// Shared memory holds each warpgroup's stages and patches, the filters, the lookups and the
// barriers.
struct ResidentLayout {
  static constexpr int kMaxPasses = 4, kMaxSteps = 72, kMaxStages = 2;
  static constexpr int kBarriers = kMaxStages + 2;  // Of a warpgroup. Two are for its residuals.

  // Where a step starts, within a pass's filters and within a stage or the patches.
  struct Step {
    uint32_t filters, pixels;
  };

  ResidentLayout(const ConvPlan& plan, const Convolution& conv, const Device& device);

  Step step_at(int layer, int step, const Window& window) const;

  bool fits;
  ResidentTile tile;
  ResidentFilters filters[kResidentLayers];

  // A stage has a box for each slice of the channels of each tap. With a halo, taps that lie whole
  // strides apart share theirs. A shortcut's pixels follow.
  int box_rows, box_columns, box_bytes, boxes, shortcut_at, stage_bytes;
  int patch_bytes, patches;

  int tiles_down, tiles_across, tiles, filter_blocks, pixel_blocks;
  int warpgroups, stages;
  int patches_at, barriers_at, bytes;
};

bool suits_resident(const Convolution& conv, const Device& device);

void launch_resident(const ConvPlan& plan, const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
