// How a problem maps to the warpgroup kernel: its slices, its blocks and their shared memory.
#pragma once

#include "kernels/families/gemm_sm80/tiles.h"

namespace convpack::cuda {

constexpr int slice_channels(DataType type) { return kSliceBytes / size_of(type); }

// A warp stores its results in patches of kPatchRows pixels, by kSliceBytes of filters.
constexpr int kPatchBytes = kPatchRows * kSliceBytes;

// Where its patches would leave too few stages, a warp uses so many again and again.
constexpr int kReusedPatches = 2;

// The warpgroups that have one table of scales and biases. The widest tile has no room for two.
constexpr int table_sharers(int filters, int warpgroups) { return filters > 128 ? warpgroups : 1; }

// Of one such table. For bytes, the lookup follows it.
CONVPACK_PORTABLE int table_bytes(int filters, bool has_bytes, bool post_affine) {
  return (has_bytes || post_affine ? 4 : 2) * filters * sizeof(float) +
         has_bytes * Requantization::kLookupBytes;
}

inline int table_bytes(int filters, const Convolution& conv) {
  return table_bytes(filters, size_of(conv.type) == 1, conv.epilogue.post_affine);
}

// Each stage's factors are the gates of so many images, or else a norm's scales and biases.
constexpr int kGatedImages = 8, kFactorBytes = kGatedImages * kSliceBytes;

// A cluster must fit in one group of multiprocessors, which leaves some over.
inline int usable_multiprocessors(int splits, const Device& device) {
  return splits > 2 ? device.multiprocessors * 7 / 8 : device.multiprocessors;
}

struct WarpgroupLayout {
  static constexpr int kMaxSplits = 4;  // Each block of a cluster must finish some warp's rows.
  static constexpr int kMaxStages = 8, kBarrierBytes = 256;

  WarpgroupLayout(const WarpgroupTile& tile, int splits, const Convolution& conv,
                  const Device& device);

  // Whether the tile can compute a problem that suits_tensor_maps accepted.
  bool fits;

  int slices_per_tap, slices, slices_per_split;
  int filter_tiles, pixel_tiles, tiles, blocks;
  int warp_patches;
  int stages, factors_at, patches_at, inbox_at, table_at, barriers_at, bytes;

  // What threads load needs a fence before it is multiplied. In a long run of tiles of one slice,
  // the loaders have time for it and the others have none. They then hand over each stage late.
  static constexpr int kHandOverDelay = 2;
  bool loaders_fence;
};

struct ShiftRuns;

// How the slices of a shift are loaded. Each mask has a bit for each slice.
struct ShiftLoads {
  static ShiftLoads of(const Convolution& conv, const ShiftRuns& shift,
                       const WarpgroupLayout& layout);

  uint64_t by_threads;  // The copy engine loads the others.
  uint64_t unfenced;    // Those that the multiplying warps must fence.
  bool fetches_lines;
};

// Whether the copy engine can read the windows of x.
bool suits_window_map(const Convolution& conv);

// The same for the windows of which a shift's directions are taps.
bool suits_shift_map(const Convolution& conv);

// Whether it can read the residual and write the result.
bool suits_result_maps(const Convolution& conv);

// Whether it can do that and read the operands.
bool suits_tensor_maps(const Convolution& conv);

// Whether the pixels lie at even distances, so that the images are the rows of one matrix.
bool is_matrix(const Image& image);

// The distance between two pixels of such images.
inline int pixel_pitch(const Image& image) {
  return image.w > 1   ? image.stride_w
         : image.h > 1 ? image.stride_h
         : image.n > 1 ? image.stride_n
                       : image.c;
}

}  // namespace convpack::cuda
