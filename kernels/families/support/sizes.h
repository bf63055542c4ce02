// Sizes that the kernels and the planner must agree on.
#pragma once

namespace convpack::cuda {

// The depth of one tensor core product.
constexpr int kStepBytes = 32;

// The largest cluster that CUDA calls portable.
constexpr int kMaxSplits = 8;

// For a block, on sm_75. Every problem of a region has a kernel that needs no more.
constexpr int kLeastSharedBytes = 64 << 10;

// With this padding of each row, a StagedTile has no bank conflicts.
constexpr int kStagedPadding = 8;

constexpr int staged_bytes(int rows, int columns) {
  return rows * (columns + kStagedPadding) * sizeof(float);
}

}  // namespace convpack::cuda
