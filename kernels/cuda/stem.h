#pragma once

#include "kernels/compute/convolution.h"
#include "kernels/cuda/queue.h"
#include "kernels/cuda/support/sizes.h"

namespace convpack::cuda {

// Shared memory holds the staged sums, the filters, each depth's offset into the patch, the patch.
struct StemStorage {
  static constexpr int kMaxChannels = 4, kTileHeight = 8, kTileWidth = 16;

  explicit StemStorage(const Convolution& conv)
      : filters(conv.epilogue.y.c <= 32 ? 32 : 64),
        patch_height((kTileHeight - 1) * conv.window.h.stride + conv.window.h.span()),
        patch_width((kTileWidth - 1) * conv.window.w.stride + conv.window.w.span()),
        steps(ceil_div(conv.depth() * size_of(conv.type), kStepBytes)),
        filter_pitch(steps * kStepBytes + kVectorBytes),  // An odd count of chunks: no conflicts.
        filters_at(staged_bytes(kTileHeight * kTileWidth, filters)),
        offsets_at(filters_at + filters * filter_pitch),
        patch_at(offsets_at + steps * kStepBytes / size_of(conv.type) * sizeof(int)),
        bytes(patch_at + int64_t{patch_height} * patch_width * conv.x.c * size_of(conv.type)) {}

  int filters, patch_height, patch_width, steps, filter_pitch;
  int filters_at, offsets_at, patch_at;
  int64_t bytes;
};

// Whether the input has so few channels, and the window is so small, that the stem kernel serves.
inline bool fits_stem(const Convolution& conv, const Device& device) {
  return conv.groups == 1 && conv.shift == nullptr && conv.x.c <= StemStorage::kMaxChannels &&
         StemStorage(conv).bytes <= device.shared_bytes_per_block;
}

void launch_stem(const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
