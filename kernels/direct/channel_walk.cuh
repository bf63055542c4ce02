// Runs the passes of a Walk, on either device.
#pragma once

#include "kernels/direct/context.h"
#include "kernels/direct/walk_kernel.cuh"

namespace convpack::direct {

void add_splits(const Context& context, PartialSums partial, const ChannelTotals& totals);

// The CPU takes short stretches, as the GPU's threads do, so that sums in fp32 lose as little.
template <class Kind, int Inputs>
struct Stretch {
  using T = typename Kind::Element;
  static constexpr int kItems = 64;

  template <class Take>
  CONVPACK_PORTABLE void for_each(const Take& take) const {
    for (int item = first; item < first + kItems && item < walk.items; ++item) {
      const unsigned offset = walk.offset<Kind>(item, channel);
      Run<T, 1> runs[Inputs];
      for (int j = 0; j < Inputs; ++j)
        runs[j].element[0] = static_cast<const T*>(walk.inputs[j])[offset];
      take(runs, offset);
    }
  }

  const Walk& walk;
  int channel, first;
};

template <Pass What, class Worker, class Kind, class Problem>
void walk_on_cpu(const WalkArguments<Problem>& a) {
  for (int channel = 0; channel < a.walk.channels; ++channel) {
    long double first = 0, second = 0;  // One long chain, where the GPU has a tree.
    for (Stretch<Kind, Worker::kInputs> stretch{a.walk, channel, 0}; stretch.first < a.walk.items;
         stretch.first += stretch.kItems) {
      Worker worker(a.problem,
                    {channel, int(a.walk.template offset<Kind>(stretch.first, channel))});
      if constexpr (What == Pass::kWrite) {
        a.totals.give_to(worker, channel);
        worker.write(stretch);
      } else {
        worker.add(stretch);
        const double2 sums = worker.totals(0);
        a.partial.store(0, channel, a.walk.channels,
                        {double(first += sums.x), double(second += sums.y)});
      }
    }
  }
}

// Calls `function(walk, kind)` with the widest runs that all arrays allow. They are the inputs, and
// then any output, all in the layout of `shape`.
template <class T, int Width = kVectorWidth<T>, class Function>
void with_walk(const Context& context, const Volume& shape,
               std::initializer_list<const void*> arrays, const Function& function) {
  const int inner = Walk::inner_of(shape), along = inner == 1 ? shape.c : inner;
  if constexpr (Width > 1) {
    const auto is_suited = [](const void* data) { return is_aligned(data, Width * sizeof(T)); };
    if (!context.queue || along % Width != 0 ||
        !std::all_of(arrays.begin(), arrays.end(), is_suited))
      return with_walk<T, (Width > 4 ? 4 : 1)>(context, shape, arrays, function);
  }
  const Walk walk(shape, Width, arrays.begin()[0], arrays.begin()[arrays.size() > 1]);
  inner == 1 ? function(walk, RunKind<T, Width, Width>{}) : function(walk, RunKind<T, Width, 1>{});
}

// Where channels are adjacent, a block takes up to `bytes` of each pixel.
template <class Kind>
cuda::LaunchShape blocks_of(const Walk& walk, int bytes) {
  const int across = walk.channels / Kind::kChannels,
            most_lanes =
                walk.inner == 1 ? std::min<int>(32, bytes / sizeof(typename Kind::Values)) : 1;
  int lanes = 1;
  while (lanes < std::min(across, most_lanes)) lanes *= 2;
  return {dim3(ceil_div(across, lanes)), dim3(lanes, Walk::kThreads / lanes)};
}

// kSum gives its sums, and kWrite takes `totals`.
template <Pass What, template <class> class Worker, class Kind, class Problem>
PartialSums walk_once(Context& context, const Walk& walk, Kind, const Problem& problem,
                      const ChannelTotals& totals = {}) {
  constexpr int kLineBytes = 128;
  cuda::LaunchShape shape = blocks_of<Kind>(walk, kLineBytes);
  const int room =
      context.queue ? Walk::kResidentBlocks * context.queue->device.multiprocessors : 0;
  PartialSums partial{nullptr, std::clamp<int>(room / shape.blocks.x, 1,
                                               ceil_div<int>(walk.items, 4 * shape.threads.y))};
  if (What == Pass::kSum)
    partial.data =
        static_cast<double*>(context.take(sizeof(double2) * partial.splits * walk.channels));
  shape.blocks.y = partial.splits;
  const WalkArguments<Problem> arguments{walk, problem, totals, partial};
  if (context.queue) {
    cuda::launch<walk_kernel<What, Worker, Kind, Problem>>(shape, *context.queue, arguments);
  } else if constexpr (Kind::kWidth == 1) {
    walk_on_cpu<What, Worker<Kind>, Kind>(arguments);
  }
  return partial;
}

// The blocks for kBoth, where that is faster than three launches.
template <class Kind>
std::optional<cuda::LaunchShape> blocks_for_both(const Walk& walk, const cuda::Device& device) {
  // Narrower blocks are more, but waste the bursts of DRAM.
  constexpr int kBurstBytes = 64, kMostItems = 16, kFewestItems = 2;  // Of a thread.
  cuda::LaunchShape shape = blocks_of<Kind>(walk, kBurstBytes);
  const auto blocks = [&] { return int64_t{shape.blocks.x} * shape.blocks.y; };
  const auto items = [&] { return ceil_div<int>(walk.items, shape.blocks.y * shape.threads.y); };
  while (int(shape.blocks.y) < device.largest_cluster &&
         items() > (2 * blocks() <= device.multiprocessors ? kFewestItems : kMostItems))
    shape.blocks.y = shape.cluster_height *= 2;
  // With waves of whole channels, those of one wave can stay in L2 between the passes.
  const bool has_waves = walk.inner > 1 && blocks() >= 3 * device.multiprocessors;
  if (items() <= kMostItems || has_waves) return shape;
  return std::nullopt;
}

// Sums into `totals`, and then writes.
template <template <class> class Worker, class Kind, class Problem>
void walk_twice(Context& context, const Walk& walk, Kind kind, const Problem& problem,
                const ChannelTotals& totals) {
  if (const auto shape =
          context.queue ? blocks_for_both<Kind>(walk, context.queue->device) : std::nullopt) {
    return cuda::launch<walk_kernel<Pass::kBoth, Worker, Kind, Problem>>(
        *shape, *context.queue, WalkArguments<Problem>{walk, problem, totals});
  }
  add_splits(context, walk_once<Pass::kSum, Worker>(context, walk, kind, problem), totals);
  walk_once<Pass::kWrite, Worker>(context, walk, kind, problem, totals);
}

}  // namespace convpack::direct
