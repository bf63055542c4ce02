#pragma once

#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

// Of a block, by ConvPlan::tile. Each thread stands for one pixel of a tile.
constexpr int kStemThreads[] = {256, 128};

// Shared memory holds the filters, a lookup, each tap's offset into the patch, the patch, and the
// results that a pool reads.
struct StemLayout {
  static constexpr int kChannels = 4;  // Fewer are padded with zeros.

  StemLayout(const ConvPlan& plan, const Convolution& conv, const Device& device);

  bool fits;
  int filters, steps;
  Window pool;                      // One tap, if there is no pool.
  int output_height, output_width;  // Of a tile, after the pool.
  int height, width;                // Of a tile, before it.
  int patch_height, patch_width;
  int lookup_at, offsets_at, patch_at, results_at, result_pitch, bytes;
};

inline bool suits_stem(const Convolution& conv) {
  return conv.groups == 1 && !conv.has<ShiftMap>() && conv.x.c <= StemLayout::kChannels &&
         conv.window.taps() > 0;
}

void launch_stem(const ConvPlan& plan, const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
