// Sizes that the kernels and the planner must agree on.
#pragma once

namespace convpack::cuda {

// The depth of one tensor core product.
constexpr int kStepBytes = 32;

// The largest cluster that every GPU with clusters supports.
constexpr int kMaxSplits = 8;

// With this padding of each row, a StagedTile has no bank conflicts.
constexpr int kStagedPadding = 8;

constexpr int staged_bytes(int rows, int columns) {
  return rows * (columns + kStagedPadding) * sizeof(float);
}

}  // namespace convpack::cuda
