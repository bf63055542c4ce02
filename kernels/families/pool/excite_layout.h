// How a squeeze-and-excite maps to clusters of blocks, each of which takes a few images.
#pragma once

#include "kernels/device/queue.h"
#include "kernels/problem/excitation.h"

namespace convpack::cuda {

// A block's share of one layer: so many filters, by so many runs of their inputs.
struct LayerShare {
  Divisor filters;
  int runs;
  int lane_bits;  // Adjacent lanes share a filter.
  int staged_at;  // Of its weights in shared memory, whose rows take an odd count of runs.
};

// Shared memory holds the sums of the pixels, each block's share of the hidden layer's sums, and
// the layers if there is room.
struct ExciteLayout {
  static constexpr int kThreads = 512, kWidth = 8;
  static constexpr int kPixelBytesInFlight = 128;  // Of a thread.
  static_assert(Excitation::kMaxChannels <= kThreads * kWidth);

  ExciteLayout(const Excitation& e, const Device& device);

  int cluster, images;  // Of a cluster.
  Divisor slices;       // Of the channels. The blocks that have the same one divide the pixels.
  Divisor slice_runs, columns;  // The second counts those of all images.
  int sharers;                  // Threads that sum the same column.
  LayerShare squeeze, excite;
  Divisor hidden;  // In whole runs.
  bool stages;
  int inbox_at, barrier_at, tables_at, bytes;
};

}  // namespace convpack::cuda
