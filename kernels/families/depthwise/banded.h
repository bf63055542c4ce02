#pragma once

#include "kernels/families/depthwise/direct.h"

namespace convpack::cuda {

// Shared memory holds a plane of the input for each channel, and then each channel's filter.
struct BandedLayout {
  static constexpr int kChannels = 8, kTileSize = 32, kMaxSteps = 3;
  static constexpr int kSumsPitch = kTileSize + 8;  // Without bank conflicts.

  // Eight adjacent outputs read so many steps of 16 columns.
  static constexpr int steps_for(int columns) { return ceil_div(columns + 7, 16); }
  static CONVPACK_PORTABLE constexpr int plane_pitch(int steps) {
    return kTileSize - 8 + 16 * steps;
  }
  static CONVPACK_PORTABLE constexpr int filter_pitch(int steps) { return 8 + 16 * steps; }

  explicit BandedLayout(const Window& window)
      : steps(steps_for(window.w.size)),
        plane_size((kTileSize + window.h.size - 1) * plane_pitch(steps)),
        filter_size(window.h.size * filter_pitch(steps)),
        bytes(kChannels * std::max(2 * (plane_size + filter_size), 4 * kTileSize * kSumsPitch)) {}

  int steps, plane_size, filter_size, bytes;
};

inline bool suits_bands(const Convolution& conv, const Device& device) {
  const auto suits = [](const WindowAxis& axis) {
    return axis.stride == 1 && axis.dilation == 1 && axis.size > 0 &&
           BandedLayout::steps_for(axis.size) <= BandedLayout::kMaxSteps;
  };
  return size_of(conv.type) == 2 && has_depthwise_vectors(conv) && conv.window.taps() >= 25 &&
         suits(conv.window.h) && suits(conv.window.w) &&
         BandedLayout(conv.window).bytes <= device.shared_bytes_per_block;
}

void launch_banded_depthwise(const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
