// The instances of the implicit GEMM. The launcher compiles, and the planner offers, just these.
#pragma once

#include <algorithm>
#include <iterator>

#include "kernels/cuda/conv_plan.h"
#include "kernels/cuda/support/sizes.h"

namespace convpack::cuda {

// Each pipeline stage holds this much of the depth of every pixel and filter of a tile.
constexpr int kSliceBytes = 128;

// The largest cluster that every GPU with clusters supports.
constexpr int kMaxSplits = 8;

struct GemmTile {
  constexpr int threads() const { return 32 * (pixels / warp_pixels) * (filters / warp_filters); }
  constexpr int stage_bytes() const { return (pixels + filters) * kSliceBytes; }

  // The sums reuse the pipeline's memory, and a shallow product needs few stages.
  constexpr int shared_bytes(int slices) const {
    return std::max(std::min(stages, slices) * stage_bytes(), staged_bytes(pixels, filters));
  }

  int pixels, filters;
  int warp_pixels, warp_filters;
  int stages;
  int resident_blocks;  // That the registers must allow on a multiprocessor.
};

constexpr GemmTile kGemmTiles[] = {
    {128, 128, 64, 64, 3, 2}, {128, 64, 64, 32, 3, 3}, {128, 32, 32, 32, 3, 4},
    {64, 64, 32, 32, 4, 4},   {64, 32, 16, 32, 4, 5},  {32, 32, 16, 16, 6, 5},
};
constexpr int kGemmTileCount = std::size(kGemmTiles);

// The rarer paths get few tiles, to keep the build short.
constexpr bool has_gemm_instance(ConvPath path, int tile, bool strict_fp32) {
  const GemmTile& shape = kGemmTiles[tile];
  const bool small_square = shape.pixels == shape.filters && shape.pixels <= 64;
  const bool is_fallback = path == ConvPath::kGather || path == ConvPath::kAnyShift;
  if (strict_fp32) return small_square && (is_fallback || path == ConvPath::kWindow);
  return small_square || !(is_fallback || path == ConvPath::kWindowWords);
}

inline int depth_slices(const Convolution& conv) {
  return ceil_div(conv.depth(), kSliceBytes / size_of(conv.type));
}

inline bool is_strict_fp32(const Convolution& conv, const Queue& queue) {
  return conv.type == DataType::kFloat32 && !queue.allow_tf32;
}

template <class T, bool StrictFp32>
void launch_gemm(const ConvPlan& plan, const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
