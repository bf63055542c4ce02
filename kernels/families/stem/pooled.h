// How the commonest first convolution and max-pool map to a kernel of their own. It needs wgmma.
#pragma once

#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

// Each warpgroup of a block goes down one piece of a strip of the pool's results.
struct PooledLayout {
  static constexpr int kMostWarpgroups = 3, kFilters = 64;
  static constexpr int kMostColumns = 30;  // They read 127 of x, and a thread loads one.

  PooledLayout(const Convolution& conv, const Device& device);

  int across, columns, down, rows, warpgroups;
};

// A 3x3 or 7x7 window and a 3x3 pool, both at stride 2.
bool suits_pooled_stem(const Convolution& conv, const Device& device);

void launch_pooled_stem(const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
