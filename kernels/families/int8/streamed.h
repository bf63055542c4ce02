// How a shallow 8-bit convolution maps to the streamed kernel.
#pragma once

#include "kernels/families/gemm_sm90/layout.h"
#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

// Two masks of 16 bits tell which of its taps exist.
inline bool has_small_window(const Convolution& conv) {
  const auto& [h, w] = conv.window;
  return h.dilation == 1 && w.dilation == 1 && std::max(h.size, w.size) < 16;
}

// Whether a word of x is a whole pixel, and so one tap.
inline bool streams_taps(const Convolution& conv) {
  return conv.x.c == 4 && conv.x.has_runs_of(4, conv.type) && has_small_window(conv);
}

// 64 channels would fill only half of each slice of the matrix-product kernels.
inline bool streams_windows(const Convolution& conv) {
  return conv.x.c == 64 && conv.x.has_runs_of(kVectorBytes, conv.type) && has_small_window(conv) &&
         conv.window.taps() > 1 && conv.window.taps() <= 25 && conv.epilogue.is_lean();
}

struct StreamLayout {
  static constexpr int kThreads = 128, kPixels = 32;  // Each warp takes so many pixels at a time,
  static constexpr int kFilters = 32;                 // and goes through groups of so many filters.
  static constexpr int kMaxGroups = 8, kMaxSteps = 8;
  static constexpr int kTableBytes = kFilters * 16;  // Of a group.
  static constexpr int kTapBytes = kMaxSteps * 8 * 8;

  static constexpr int kResidentForWindows = 3;

  static constexpr int resident_blocks(int steps, bool is_lean) {
    return (steps <= 2 ? 6 : steps <= 4 ? 5 : 4) - !is_lean;
  }

  StreamLayout(const ConvPlan& plan, const Convolution& conv, const Device& device)
      : steps(ceil_div(conv.depth(), kStepBytes)),
        groups(plan.splits),
        group_bytes(kTableBytes + steps * kFilters * kStepBytes),
        rows_at(kTapBytes + groups * group_bytes),
        row_pitch((groups | 1) * kFilters),  // An odd count of groups: no conflicts.
        bytes(rows_at + kThreads * row_pitch),
        filter_blocks(ceil_div(conv.epilogue.y.c, groups * kFilters)),
        tiles(ceil_div(conv.epilogue.y.pixels(), kThreads)) {
    const int by_registers = streams_windows(conv)
                                 ? kResidentForWindows
                                 : resident_blocks(steps, conv.epilogue.is_lean());
    const int resident = std::min(by_registers, device.resident_blocks(bytes));
    rounds = ceil_div(tiles, std::max(1, resident * device.multiprocessors / filter_blocks));
    pixel_blocks = ceil_div(tiles, rounds);
  }

  int steps, groups, group_bytes;
  int rows_at, row_pitch, bytes;  // Shared memory holds the taps, the groups, and rows of results.
  int filter_blocks, tiles;
  int rounds, pixel_blocks;
};

inline bool suits_streams(const Convolution& conv) {
  const Epilogue& epilogue = conv.epilogue;
  const bool suits_residual =
      epilogue.residual_place == Residual::kNone ||
      (epilogue.residual_place == Residual::kBefore &&
       epilogue.residual.pixels() == epilogue.y.pixels() && is_matrix(epilogue.residual));
  const bool is_shallow =
      conv.depth() <= StreamLayout::kMaxSteps * kStepBytes &&
      (streams_taps(conv) || (conv.window.is_pointwise() && conv.x.has_runs_of(8, conv.type)));
  return bits_of(conv.type) == 8 && conv.groups == 1 && !conv.has<ShiftMap>() &&
         (is_shallow || streams_windows(conv)) && is_aligned(conv.weights, 8) &&
         epilogue.allows_vectors(conv.type) && is_matrix(epilogue.y) && suits_residual;
}

void launch_streamed(const ConvPlan& plan, const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
