// A pass over dense arrays in which each thread keeps to its channels, so that it holds their
// constants and their sums in registers. The arrays are [outer, channels, inner], in any layout.
//
// A `Worker<T, Width>` is made for each thread, from the problem and a Start. It `take`s runs of
// its kInputs arrays. If it kSums, it then has two `total`s for each element of a run.
#pragma once

#include "kernels/calls/array.h"
#include "kernels/calls/context.h"
#include "kernels/cuda/support/launch.cuh"

namespace convpack::calls {

struct Start {
  CONVPACK_PORTABLE int channel_of(int element) const { return channel + element * channel_step; }

  int channel, channel_step;  // A run lies across channels, or within one.
  int offset;                 // Of some run of this thread's.
};

struct Walk {
  static constexpr int kThreads = 256, kResidentBlocks = 2;

  // `shape` is dense, and not empty.
  Walk(const Volume& shape, int width, const void* first, const void* second)
      : inputs{first, second},
        channels(shape.c),
        inner(inner_of(shape)),
        width(width),
        runs(inner == 1 ? 1 : inner / width),
        items(shape.voxels() / inner * runs.value()) {}

  static int inner_of(const Volume& shape) { return shape.c > 1 ? shape.stride_c : shape.voxels(); }

  CONVPACK_PORTABLE int offset(int item, int channel) const {
    const auto [outer, run] = runs.divide(item);
    return (outer * channels + channel) * inner + run * width;
  }

  // A block's x counts runs of channels, of which it has `lanes` at most. Its y shares their items.
  cuda::LaunchShape blocks(int lanes) const {
    const int across = inner == 1 ? channels / width : channels,
              count = inner == 1 ? ceil_div(across, lanes) : across;
    return {dim3(count), dim3(ceil_div(across, count), kThreads / ceil_div(across, count))};
  }

  const void* inputs[2];
  int channels, inner, width;
  Divisor runs;  // Along `inner`.
  int items;     // Of a channel.
};

// Sums that are not yet added over the splits: [splits, 2, channels].
struct PartialSums {
  double* data;
  int splits;
};

// Where two sums of each channel go. With a `count`, they become a mean and a variance.
struct ChannelTotals {
  CONVPACK_PORTABLE void store(int channel, double sum, double squares) const {
    if (count > 0) {
      sum /= count, squares = squares / count - sum * sum;
      if (squares < 0) squares = 0;
    }
    store_any<double, 1>(type, first, channel, {sum});
    store_any<double, 1>(type, second, channel, {squares});
  }

  int channels;
  DataType type;
  void *first, *second;
  int count = 0;
};

void add_splits(const Context& context, PartialSums partial, const ChannelTotals& totals);

template <class Problem>
struct WalkArguments {
  Walk walk;
  Problem problem;
  double* partial;
  ChannelTotals totals;
};

// Calls `take(channel, first sum, second sum)` in one thread for each of the block's channels.
template <int Width, class Worker, class Take>
__device__ void add_in_block(const Walk& walk, const Worker& worker, const Take& take) {
  __shared__ double sums[2 * Width][Walk::kThreads];
  const int own = threadIdx.y * blockDim.x + threadIdx.x, kept = walk.inner == 1 ? Width : 1;
#pragma unroll
  for (int i = 0; i < 2 * Width; ++i) {
    const double total = worker.total(i % 2, i / 2);
    i < 2 * kept ? sums[i][own] = total : sums[i % 2][own] += total;
  }
  // Each sum of each lane has a team of adjacent threads, which add every team-th row.
  const int count = 2 * kept * blockDim.x,
            team = min(32, 1 << (31 - __clz(blockDim.x * blockDim.y / count)));
  const int index = min(own / team, count - 1), lane = index / 2 % blockDim.x,
            element = index / 2 / blockDim.x;
  double* column = sums[2 * element + index % 2] + lane;
  const bool leads = own % team == 0 && own / team < count;
  __syncthreads();
  double total = 0;
  for (int row = own % team; row < blockDim.y; row += team) total += column[row * blockDim.x];
  const int in_warp = min(32, int(blockDim.x * blockDim.y) - own / 32 * 32);
  for (int step = team / 2; step > 0; step /= 2)
    total += __shfl_down_sync(~0u >> (32 - in_warp), total, step, team);
  __syncthreads();
  if (leads) *column = total;
  __syncthreads();
  const int channel = (blockIdx.x * blockDim.x + lane) * kept + element;
  if (leads && index % 2 == 0 && channel < walk.channels)
    take(channel, total, column[Walk::kThreads]);
}

// A pass that writes goes backwards, and so starts on what the pass before it left in L2.
template <class Worker, class T, int Width, class Problem>
__device__ __forceinline__ Worker walk_items(const Walk& walk, const Problem& problem) {
  constexpr int kInFlight = 8 / Worker::kInputs;
  const int step = walk.inner == 1,
            channel = (blockIdx.x * blockDim.x + threadIdx.x) * (step ? Width : 1);
  const int own = min(channel, walk.channels - (step ? Width : 1)),
            items = channel == own ? walk.items : 0;
  const int stride = gridDim.y * blockDim.y;
  const auto offset_of = [&](int item) {
    item = min(item, walk.items - 1);
    return walk.offset(Worker::kSums ? item : walk.items - 1 - item, own);
  };
  int item = blockIdx.y * blockDim.y + threadIdx.y;
  Worker worker(problem, {own, step, offset_of(item)});
  for (; item < items; item += kInFlight * stride) {
    Run<T, Width> runs[kInFlight][Worker::kInputs];
    int offsets[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      offsets[i] = offset_of(item + i * stride);
#pragma unroll
      for (int j = 0; j < Worker::kInputs; ++j)
        runs[i][j] = Run<T, Width>::load_or_zero(static_cast<const T*>(walk.inputs[j]) + offsets[i],
                                                 item + i * stride < items);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (item + i * stride < items) worker.take(runs[i], offsets[i]);
    }
  }
  return worker;
}

// With a worker `Then`, a block has its channels to itself, and goes on from their totals.
template <class Worker, class Then, class T, int Width, class Problem>
__global__ void __launch_bounds__(Walk::kThreads, Walk::kResidentBlocks)
    walk_kernel(const __grid_constant__ WalkArguments<Problem> a) {
  cuda::wait_for_previous_kernel();
  const Worker worker = walk_items<Worker, T, Width>(a.walk, a.problem);
  if constexpr (!std::is_void_v<Then>) {
    add_in_block<Width>(a.walk, worker, [&](int channel, double first, double second) {
      a.totals.store(channel, first, second);
    });
    __syncthreads();
    walk_items<Then, T, Width>(a.walk, a.problem);
  } else if constexpr (Worker::kSums) {
    add_in_block<Width>(a.walk, worker, [&](int channel, double first, double second) {
      double* own = a.partial + 2 * blockIdx.y * a.walk.channels + channel;
      own[0] = first, own[a.walk.channels] = second;
    });
  }
}

// In short stretches, as the GPU's threads take them, so that sums in fp32 lose as little.
template <class Worker, class T, class Problem>
void walk_on_cpu(const Walk& walk, const Problem& problem, double* sums) {
  constexpr int kStretch = 64;
  for (int channel = 0; channel < walk.channels; ++channel) {
    long double totals[2] = {};  // One long chain, where the GPU has a tree.
    for (int first = 0; first < walk.items; first += kStretch) {
      Worker worker(problem, {channel, 0, walk.offset(first, channel)});
      for (int item = first; item < std::min(first + kStretch, walk.items); ++item) {
        const int offset = walk.offset(item, channel);
        Run<T, 1> runs[Worker::kInputs];
        for (int j = 0; j < Worker::kInputs; ++j)
          runs[j].element[0] = static_cast<const T*>(walk.inputs[j])[offset];
        worker.take(runs, offset);
      }
      if constexpr (Worker::kSums) {
        for (int which = 0; which < 2; ++which)
          sums[which * walk.channels + channel] = totals[which] += worker.total(which, 0);
      }
    }
  }
}

// Calls `function(walk, width)` with the widest runs that all arrays allow, as an integral
// constant. They are the inputs, and then any output, all in the layout of `shape`.
template <class T, int Width = kVectorWidth<T>, class Function>
void with_walk(const Context& context, const Volume& shape,
               std::initializer_list<const void*> arrays, const Function& function) {
  if constexpr (Width > 1) {
    const auto is_suited = [](const void* data) { return is_aligned(data, Width * sizeof(T)); };
    const int inner = Walk::inner_of(shape), along = inner == 1 ? shape.c : inner;
    if (!context.queue || along % Width != 0 ||
        !std::all_of(arrays.begin(), arrays.end(), is_suited))
      return with_walk<T, (Width > 4 ? 4 : 1)>(context, shape, arrays, function);
  }
  function(Walk(shape, Width, arrays.begin()[0], arrays.begin()[arrays.size() > 1]),
           std::integral_constant<int, Width>{});
}

template <template <class, int> class Worker, class T, int Width, class Problem>
PartialSums walk_once(Context& context, const Walk& walk, const Problem& problem) {
  cuda::LaunchShape shape = walk.blocks(std::min<int>(16, 128 / (Width * sizeof(T))));
  const int room =
      context.queue ? Walk::kResidentBlocks * context.queue->device.multiprocessors : 0;
  PartialSums partial{nullptr, std::clamp<int>(room / shape.blocks.x, 1,
                                               ceil_div<int>(walk.items, 4 * shape.threads.y))};
  if (Worker<T, Width>::kSums)
    partial.data =
        static_cast<double*>(context.take(sizeof(double) * 2 * partial.splits * walk.channels));
  shape.blocks.y = partial.splits;
  if (context.queue) {
    cuda::launch<walk_kernel<Worker<T, Width>, void, T, Width, Problem>>(
        shape, *context.queue, WalkArguments<Problem>{walk, problem, partial.data});
  } else if constexpr (Width == 1) {
    walk_on_cpu<Worker<T, 1>, T>(walk, problem, partial.data);
  }
  return partial;
}

// `First` sums into `totals`, which `Then` reads. Small arrays take one launch in the place of
// three.
template <template <class, int> class First, template <class, int> class Then, class T, int Width,
          class Problem>
void walk_twice(Context& context, const Walk& walk, const Problem& problem,
                const ChannelTotals& totals) {
  constexpr int kSectorBytes = 32;
  // For a thread. Where channels are adjacent, they make too few blocks for more.
  const int most_items = walk.inner == 1 ? 4 : 32;
  const cuda::LaunchShape shape =
      walk.blocks(std::min<int>(16, kSectorBytes / (Width * sizeof(T))));
  if (context.queue && walk.items <= most_items * shape.threads.y) {
    return cuda::launch<walk_kernel<First<T, Width>, Then<T, Width>, T, Width, Problem>>(
        shape, *context.queue, WalkArguments<Problem>{walk, problem, nullptr, totals});
  }
  add_splits(context, walk_once<First, T, Width>(context, walk, problem), totals);
  walk_once<Then, T, Width>(context, walk, problem);
}

}  // namespace convpack::calls
