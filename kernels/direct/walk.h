// A pass over dense arrays in which each thread keeps to its channels, so that it holds their
// constants and their sums in registers. The arrays are [outer, channels, inner], in any layout.
//
// A `Worker<Kind>` is made for each thread, from the problem and a Start. It gets the runs of its
// kInputs arrays some at a time, as an object whose `for_each` gives them with their offset.
// In a pass that sums, it `add`s them, and then has two `totals` for each of its channels. In a
// pass that writes, it `adopt`s the totals of whole channels, and then `write`s a result for each
// run.
#pragma once

#include "kernels/direct/array.h"

namespace convpack::direct {

// A run lies across `Width` channels, or within one.
template <class T, int Width, int Channels>
struct RunKind {
  static_assert(Channels == Width || Channels == 1);
  using Element = T;
  using Values = Run<T, Width>;
  static constexpr int kWidth = Width, kChannels = Channels;

  // Of the elements that belong to one channel.
  template <class Real>
  static CONVPACK_PORTABLE Real total(const Real (&values)[Width], int channel) {
    Real sum = values[channel];
    CONVPACK_UNROLL
    for (int i = Channels; i < Width; ++i) sum += values[i];
    return sum;
  }
};

struct Start {
  int channel;
  int offset;  // Of some run of this thread's.
};

struct Walk {
  static constexpr int kThreads = 256, kResidentBlocks = 2;
  static constexpr int kMostChannels = 64;  // Of a block.

  // `shape` is dense, and not empty.
  Walk(const Volume& shape, int width, const void* first, const void* second)
      : inputs{first, second},
        channels(shape.c),
        inner(inner_of(shape)),
        runs(inner == 1 ? 1 : inner / width),
        items(shape.voxels() / inner * runs.value()),
        gap(channels * inner - runs.value() * width) {}

  static int inner_of(const Volume& shape) { return shape.c > 1 ? shape.stride_c : shape.voxels(); }

  // It may wrap round for an item that does not exist.
  template <class Kind>
  CONVPACK_PORTABLE unsigned offset(int item, int channel) const {
    if (Kind::kChannels > 1) return unsigned(item) * channels + channel;
    const unsigned outer = runs.divide(item).quotient;
    return outer * gap + unsigned(item) * Kind::kWidth + channel * inner;
  }

  const void* inputs[2];
  int channels, inner;
  Divisor runs;  // Along `inner`.
  int items;     // Of a channel.
  int gap;       // From the end of a channel's runs to the start of its next ones.
};

// Sums that are not yet added over the splits: [splits, 2, channels].
struct PartialSums {
  CONVPACK_PORTABLE double2 load(int split, int channel, int channels) const {
    const double* own = data + 2 * split * channels + channel;
    return {own[0], own[channels]};
  }

  CONVPACK_PORTABLE void store(int split, int channel, int channels, double2 sums) const {
    double* own = data + 2 * split * channels + channel;
    own[0] = sums.x, own[channels] = sums.y;
  }

  double* data;
  int splits;
};

// Where two sums of each channel go, as fp32 or fp64. With a `count`, they become a mean and a
// variance.
struct ChannelTotals {
  CONVPACK_PORTABLE double2 finished(double2 sums) const {
    if (count == 0) return sums;
    const double mean = sums.x / count, variance = sums.y / count - mean * mean;
    return {mean, variance < 0 ? 0 : variance};
  }

  template <class Real>
  CONVPACK_PORTABLE void store(int channel, Real first_total, Real second_total) const {
    static_cast<Real*>(first)[channel] = first_total;
    static_cast<Real*>(second)[channel] = second_total;
  }

  template <class Worker>
  CONVPACK_PORTABLE void give_to(Worker& worker, int channel) const {
    using Real = typename Worker::Real;
    worker.adopt(static_cast<const Real*>(first) + channel,
                 static_cast<const Real*>(second) + channel);
  }

  int channels;
  DataType type;
  void *first, *second;
  int count = 0;
};

enum class Pass { kSum, kWrite, kBoth };

template <class Problem>
struct WalkArguments {
  Walk walk;
  Problem problem;
  ChannelTotals totals;  // Not for kSum.
  PartialSums partial;   // For kSum alone.
};

}  // namespace convpack::direct
