// How a shallow 8-bit convolution maps to the streamed kernel.
#pragma once

#include "kernels/cuda/choice/plan.h"
#include "kernels/cuda/hopper/layout.h"

namespace convpack::cuda {

struct StreamLayout {
  static constexpr int kThreads = 128, kPixels = 32;  // Each warp takes so many pixels at a time,
  static constexpr int kFilters = 32;                 // and goes through groups of so many filters.
  static constexpr int kMaxGroups = 8, kMaxSteps = 8;
  static constexpr int kTableBytes = kFilters * 16;  // Of a group.
  static constexpr int kTapBytes = kMaxSteps * 8 * 8;

  static constexpr int resident_blocks(int steps) { return steps <= 2 ? 6 : steps <= 4 ? 5 : 4; }

  StreamLayout(const ConvPlan& plan, const Convolution& conv, const Device& device)
      : steps(ceil_div(conv.depth(), kStepBytes)),
        groups(plan.splits),
        group_bytes(kTableBytes + steps * kFilters * kStepBytes),
        bytes(kTapBytes + groups * group_bytes),
        filter_blocks(ceil_div(conv.epilogue.y.c, groups * kFilters)),
        tiles(ceil_div(conv.epilogue.y.pixels(), kThreads)) {
    const int resident = std::min(resident_blocks(steps), device.resident_blocks(bytes));
    rounds = ceil_div(tiles, std::max(1, resident * device.multiprocessors / filter_blocks));
    pixel_blocks = ceil_div(tiles, rounds);
  }

  int steps, groups, group_bytes, bytes;
  int filter_blocks, tiles, rounds, pixel_blocks;
};

// Whether a word of x is a whole pixel, and so one tap. Two masks of 16 bits tell which exist.
inline bool streams_taps(const Convolution& conv) {
  const auto& [h, w] = conv.window;
  return conv.x.c == 4 && conv.x.has_runs_of(4, conv.type) && h.dilation == 1 && w.dilation == 1 &&
         std::max(h.size, w.size) < 16;
}

inline bool suits_streams(const Convolution& conv) {
  const Epilogue& epilogue = conv.epilogue;
  const bool suits_residual =
      epilogue.residual_place == Residual::kNone ||
      (epilogue.residual.pixels() == epilogue.y.pixels() && is_matrix(epilogue.residual));
  return bits_of(conv.type) == 8 && conv.groups == 1 && conv.shift == nullptr &&
         conv.depth() <= StreamLayout::kMaxSteps * kStepBytes &&
         (streams_taps(conv) || (conv.window.is_pointwise() && conv.x.has_runs_of(8, conv.type))) &&
         is_aligned(conv.weights, 8) && epilogue.allows_vectors(conv.type) &&
         is_matrix(epilogue.y) && suits_residual;
}

void launch_streamed(const ConvPlan& plan, const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
