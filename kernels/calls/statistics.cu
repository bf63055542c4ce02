#include "kernels/calls/statistics.cuh"

#include "kernels/calls/arrange.h"
#include "kernels/calls/calls.h"
#include "kernels/calls/each_element.cuh"

namespace convpack::calls {
namespace {

struct LastPatch {
  int offset, rows;
};

template <class T, int Width>
struct PatchSums {
  static constexpr int kInputs = 1;
  static constexpr bool kSums = true;

  CONVPACK_PORTABLE PatchSums(LastPatch last, Start) : last(last) {}

  CONVPACK_PORTABLE void take(const Run<Moments, Width> (&patches)[1], int offset) {
    const double rows = offset >= last.offset ? last.rows : kPatchRows;
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) {
      const double mean = patches[0].element[i].mean;
      sums[0][i] += rows * mean, sums[1][i] += rows * mean * mean + patches[0].element[i].spread;
    }
  }

  CONVPACK_PORTABLE double total(int which, int i) const { return sums[which][i]; }

  LastPatch last;
  double sums[2][Width] = {};
};

struct SplitAdder {
  CONVPACK_PORTABLE double sum(int which, int channel, int first_split, int step) const {
    double total = 0;
    for (int split = first_split; split < partial.splits; split += step)
      total += partial.data[(2 * split + which) * totals.channels + channel];
    return total;
  }

  PartialSums partial;
  ChannelTotals totals;
};

constexpr int kAdderThreads = 128;

// A block for each channel if the splits are many, and otherwise a warp.
__global__ void add_splits_kernel(const __grid_constant__ SplitAdder adder) {
  __shared__ double2 of_warps[kAdderThreads / 32];
  const int channel = min(blockIdx.x * blockDim.y + threadIdx.y, adder.totals.channels - 1);
  cuda::wait_for_previous_kernel();
  double2 sum{adder.sum(0, channel, threadIdx.x, blockDim.x),
              adder.sum(1, channel, threadIdx.x, blockDim.x)};
  for (int lanes = 16; lanes > 0; lanes /= 2)
    sum.x += __shfl_xor_sync(~0u, sum.x, lanes), sum.y += __shfl_xor_sync(~0u, sum.y, lanes);
  if (blockDim.x > 32) {
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
    __syncthreads();
    for (int warp = 1; warp < kAdderThreads / 32; ++warp)
      sum.x += of_warps[warp].x, sum.y += of_warps[warp].y;
  }
  if (threadIdx.x == 0) adder.totals.store(channel, sum.x, sum.y);
}

struct FoldedEntry {
  CONVPACK_PORTABLE void operator()(Voxel row, int channel) const {
    const float scale = table[channel] / sqrtf(statistics[channels + channel] + epsilon);
    const float own = table[row.n * channels + channel];
    folded[row.n * channels + channel] = row.n == 0   ? scale
                                         : row.n == 1 ? fmaf(-scale, statistics[channel], own)
                                                      : own;
  }

  const float *table, *statistics;
  float* folded;
  int channels;
  float epsilon;
};

struct Summed {
  const void* x;
};

// Of each channel's values, and of their squares. `x` is dense.
PartialSums sum_moments(Context& context, const Array& x) {
  PartialSums partial{};
  if (x.n == 0) return partial;
  with_real_type(x.type, [&](auto element) {
    using T = decltype(element);
    with_walk<T>(context, x, {x.data}, [&](const Walk& walk, auto width) {
      partial = walk_once<MomentSums, T, width()>(context, walk, Summed{x.data});
    });
  });
  return partial;
}

ChannelTotals plain_totals(int channels, double* sums) {
  return {channels, DataType::kFloat64, sums, sums + channels};
}

}  // namespace

void add_splits(const Context& context, PartialSums partial, const ChannelTotals& totals) {
  const SplitAdder adder{partial, totals};
  if (context.queue == nullptr) {
    for (int c = 0; c < totals.channels; ++c)
      adder.totals.store(c, adder.sum(0, c, 0, 1), adder.sum(1, c, 0, 1));
    return;
  }
  const int rows = partial.splits > 32 ? 1 : kAdderThreads / 32;
  cuda::launch<add_splits_kernel>(
      {dim3(ceil_div(totals.channels, rows)), dim3(kAdderThreads / rows, rows)}, *context.queue,
      adder);
}

Array made_dense(Context& context, const Array& x) {
  return is_dense(x) ? x : ChannelsLast{1, x.c}.filled(context, x);
}

void channel_sums(Context& context, const Array& x, double* sums) {
  add_splits(context, sum_moments(context, made_dense(context, x)), plain_totals(x.c, sums));
}

void channel_sums(Context& context, const Moments* patches, int pixels, int channels,
                  double* sums) {
  const int count = ceil_div(pixels, kPatchRows);
  const Volume shape{{nullptr, count, channels, 1, 1, channels, 1}};
  const LastPatch last{(count - 1) * channels, pixels - (count - 1) * kPatchRows};
  with_walk<Moments>(context, shape, {patches}, [&](const Walk& walk, auto width) {
    add_splits(context, walk_once<PatchSums, Moments, width()>(context, walk, last),
               plain_totals(channels, sums));
  });
}

const float* with_statistics(Context& context, const Array& x, const float* table, int rows,
                             float epsilon) {
  auto* folded = static_cast<float*>(context.take(sizeof(float) * (rows + 2) * x.c));
  float* statistics = folded + rows * x.c;
  add_splits(context, sum_moments(context, made_dense(context, x)),
             {x.c, DataType::kFloat32, statistics, statistics + x.c, x.voxels()});
  for_each_element(context, Volume{{nullptr, rows, x.c}},
                   FoldedEntry{table, statistics, folded, x.c, epsilon});
  return folded;
}

}  // namespace convpack::calls
