// How a depthwise convolution, alone or in a DepthwiseBlock, maps to the rolling kernel.
#pragma once

#include "kernels/families/support/sizes.h"
#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

// The most rows of a piece, by ConvPlan::tile. Stored engines hold positions in this list.
constexpr int kRollingRows[] = {2, 4, 6, 8, 16};

// As many as the registers leave room for.
constexpr int resident_rolling_warps(int size) { return size == 3 ? 16 : 8; }

// A block takes four pieces of the result, each of `rows` by `strip` pixels, from anywhere in the
// batch. A warp works on a chunk of their channels at a time.
struct RollingLayout {
  static constexpr int kPieces = 4, kChunkChannels = 16, kMaxWarps = 8;

  // Eight runs, which a tensor core takes together. Of x, two adjacent pixels of each piece.
  static constexpr int kMatrixBytes = 8 * kVectorBytes;

  // One run of all of the projection's filters. Like the others' padding, its own avoids conflicts.
  static constexpr int kProjectionLineBytes =
      (DepthwiseBlock::kMaxProjectedFilters + 1) * kVectorBytes;

  static constexpr int columns_for(int size, int stride, int strip) {
    return (strip - 1) * stride + size;
  }

  // A line has one run of each pixel of one row of the pieces' inputs.
  static CONVPACK_PORTABLE constexpr int line_bytes_for(int columns) {
    return ceil_div(columns, 2) * kMatrixBytes + kVectorBytes;
  }

  RollingLayout(const ConvPlan& plan, const Convolution& conv, const Device& device);

  bool fits;
  bool expands, projects;
  int rows, strip, input_rows, columns;  // Of a piece.
  int down, across, pieces;              // The first two are of an image.
  int chunks, block_chunks, chunk_groups;
  int runs;  // Of a pixel of x, that a block loads. They fill whole steps.

  // Shared memory holds the lines of x, and then these. The results have a plane for each run.
  int row_pitch, result_pitch;
  int expansion_at, results_at, projection_at, bytes;
};

bool suits_rolling(const Convolution& conv);

template <class T>
void launch_rolling_depthwise(const ConvPlan& plan, const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
