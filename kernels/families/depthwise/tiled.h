// How a depthwise convolution, alone or in a DepthwiseBlock, maps to the tiled kernel.
#pragma once

#include "kernels/families/support/sizes.h"
#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

// A block works on so many of the depthwise layer's channels at a time.
constexpr int kChunkChannels = 32, kChunkBytes = 2 * kChunkChannels;

// Half a warp computes one strip of pixels along a row at a time.
struct DepthwiseTile {
  constexpr int width() const { return strips * strip; }

  int rows, strips, strip, threads;
};

// Stored engines hold positions in this list.
constexpr DepthwiseTile kDepthwiseTiles[] = {
    {7, 1, 7, 128},  {4, 2, 7, 128}, {7, 2, 7, 128},  {7, 2, 7, 256},  {14, 2, 7, 128},
    {14, 2, 7, 256}, {8, 4, 7, 256}, {14, 4, 7, 256}, {4, 2, 4, 128},  {8, 2, 4, 128},
    {8, 2, 4, 256},  {8, 4, 4, 128}, {8, 4, 4, 256},  {16, 4, 4, 256}, {4, 1, 4, 128},
    {2, 1, 4, 128},  // For the widest expansions, in kLeastSharedBytes.
};

constexpr int kMaxTiledThreads = 256;

// As many as the filters' registers leave room for.
constexpr int resident_tiled_blocks(int size, bool projects) {
  return size == 7 || (size == 5 && projects) ? 1 : size == 5 || projects ? 2 : 3;
}

struct TiledLayout {
  // Of the projection's sums, which a warp keeps in registers.
  static constexpr int kPixelsPerWarp = 32;

  TiledLayout(const ConvPlan& plan, const Convolution& conv, const Device& device);

  bool fits;
  bool expands, projects;
  int tile_rows, tile_columns;  // Of an image.
  int chunks, chunks_per_block, chunk_groups;
  int patch_height, patch_width, patch_pitch;
  int steps, input_pitch;  // Of the expansion.

  // Shared memory holds the depthwise layer's input, and then these.
  int results_at, inputs_at, filters_at, places_at, bytes;
};

bool suits_depthwise_tiles(const Convolution& conv);

template <class T>
void launch_tiled_depthwise(const ConvPlan& plan, const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
