// A shift in the form that the fast loader needs: a few runs of channels, each with one offset
// in memory and one word that tells where its source is missing.
#pragma once

#include <optional>

#include "kernels/families/gemm_sm80/tiles.h"
#include "kernels/problem/shift.h"

namespace convpack::cuda {

// Six distances in a word: to the first and the last frame, row and column. Each has a guard bit
// above it, so that one subtraction compares all six.
struct Margins {
  static constexpr int kLargest = 15, kFieldBits = 5;
  static constexpr uint32_t kGuards = 0b10000'10000'10000'10000'10000'10000;

  static CONVPACK_PORTABLE uint32_t along(int axis, int before, int after) {
    const uint32_t low = before < kLargest ? before : kLargest;
    const uint32_t high = after < kLargest ? after : kLargest;
    return (low | high << kFieldBits) << 2 * kFieldBits * axis;
  }

  // `room` must have all its guards set.
  static CONVPACK_PORTABLE bool suffice(uint32_t room, uint32_t needed) {
    return (~(room - needed) & kGuards) == 0;
  }
};

struct ShiftRuns {
  static constexpr int kMaxDirections = 32;
  static constexpr int kChunksPerSlice = kSliceBytes / kVectorBytes;
  // The loader looks two slices ahead, and a split of the depth can start past its end.
  static constexpr int kMaxSlices =
      ShiftMap::kMaxChannels * sizeof(float) / kSliceBytes + kMaxSplits + 2;

  // Empty unless x is channels-last, the runs are whole 16-byte chunks, and the directions are
  // few, short, and have one source inside the border and one at it.
  static std::optional<ShiftRuns> of(const Convolution& conv);

  // A direction is a tap of a window that reaches so far, along every axis, over a padding of
  // zeros. That holds for a short one at a zero border, and for standing still at any.
  static constexpr int kReach = 7;

  struct alignas(16) Entry {
    CONVPACK_PORTABLE Voxel tap() const {
      const int bytes = flags;
      return {0, bytes & 0xff, bytes >> 8 & 0xff, bytes >> 16 & 0xff};
    }

    uint32_t needed;
    int offset, offset_at_border;
    uint32_t flags;  // A byte each for its tap's frame, row and column, and then kExistsAtBorder.
  };

  static constexpr uint32_t kExistsAtBorder = 1u << 31;

  Divisor frames;
  uint64_t mixed_slices;  // A bit for each of the first 64: set unless one tap fills it.
  Entry directions[1 + kMaxDirections];  // The first is for chunks past the end, and has no source.
  uint64_t slices[kMaxSlices];           // A byte for each chunk, which indexes `directions`.
};

}  // namespace convpack::cuda
