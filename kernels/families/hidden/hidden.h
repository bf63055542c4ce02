// How two 1x1 layers, the second of which reads the first, map to one kernel. It needs wgmma.
#pragma once

#include "kernels/families/gemm_sm80/tiles.h"
#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

// Shared memory holds both layers' weights for each chunk of hidden channels, the first layer's
// table, and each warp's next pixels.
struct HiddenLayout {
  static constexpr int kChunk = 64, kWarpgroups = 3, kWarpPixels = 16;

  // x and y are as wide as the wider, in whole groups. Registers hold no more than these.
  static constexpr int kGroup = 32, kMostWidth = 3 * kGroup;

  static constexpr int first_bytes(int width) {
    return ceil_div(width, kChunk) * kChunk * kSliceBytes;
  }
  static constexpr int chunk_bytes(int width) { return first_bytes(width) + width * kSliceBytes; }
  static constexpr int pixel_pitch(int width) { return 2 * width + kVectorBytes; }

  HiddenLayout(int channels, int hidden, int filters, const Device& device)
      : width(round_up(std::max(channels, filters), kGroup)), chunks(ceil_div(hidden, kChunk)) {
    fits = device.has_wgmma && width <= kMostWidth && hidden <= device.shared_bytes_per_block;
    if (!fits) return;
    table_at = chunks * chunk_bytes(width);
    pixels_at = table_at + chunks * 2 * kChunk * sizeof(float);
    bytes = pixels_at + 4 * kWarpgroups * kWarpPixels * pixel_pitch(width);
    fits = bytes <= device.shared_bytes_per_block;
  }

  int width, chunks;
  bool fits;
  int table_at, pixels_at, bytes;
};

void launch_hidden(const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
