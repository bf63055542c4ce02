#pragma once

#include "kernels/families/support/sizes.h"
#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

// Shared memory holds the filters, each run of depth's offset into the patch, and the patch. The
// sums reuse it.
struct GroupedLayout {
  static constexpr int kPixels = 128, kFilters = 32, kWidestGroup = 64;

  explicit GroupedLayout(const Convolution& conv) {
    const Image& y = conv.epilogue.y;
    const Window& window = conv.window;
    width = ceil_div(y.w, ceil_div(y.w, y.h >= 8 ? 16 : kPixels / y.h));
    height = ceil_div(y.h, ceil_div(y.h, kPixels / width));
    patch_height = window.h.inputs_for(height);
    patch_width = window.w.inputs_for(width);
    // A block's filters may start within a group.
    const int filters = conv.group_filters(), slack = kFilters % filters == 0 ? 0 : filters - 8;
    runs = ceil_div(kFilters + slack, filters) * conv.group_channels() / 8;
    pixel_pitch = (runs | 1) * kVectorBytes;  // An odd count of runs: no conflicts.
    steps = ceil_div(2 * conv.depth(), kStepBytes);
    filter_pitch = steps * kStepBytes + kVectorBytes;
    offsets_at = kFilters * filter_pitch;
    patch_at = offsets_at + round_up<int>(2 * steps * sizeof(int), kVectorBytes);
    bytes = std::max<int64_t>(patch_at + int64_t{patch_height} * patch_width * pixel_pitch,
                              staged_bytes(kPixels, kFilters));
  }

  int height, width;  // Of a tile.
  int patch_height, patch_width, runs, pixel_pitch;
  int steps, filter_pitch;
  int offsets_at, patch_at;
  int64_t bytes;
};

inline bool suits_grouped(const Convolution& conv, const Device& device) {
  const auto& [h, w] = conv.window;
  const bool is_compact = std::max({h.span(), w.span(), h.stride, w.stride}) <= 32;
  return size_of(conv.type) == 2 && conv.groups > 1 && conv.window.taps() > 1 && is_compact &&
         conv.group_channels() <= GroupedLayout::kWidestGroup &&
         (conv.group_channels() | conv.group_filters()) % 8 == 0 &&
         conv.x.has_runs_of(kVectorBytes, conv.type) && is_aligned(conv.weights, kVectorBytes) &&
         GroupedLayout(conv).bytes <= device.shared_bytes_per_block;
}

void launch_grouped(const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
