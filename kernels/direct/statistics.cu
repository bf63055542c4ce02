#include "kernels/direct/statistics.cuh"

#include "kernels/direct/arrange.h"
#include "kernels/direct/calls.h"
#include "kernels/direct/each_element.cuh"

namespace convpack::direct {
namespace {

struct LastPatch {
  unsigned offset;
  int rows;
};

template <class Kind>
struct PatchSums {
  static constexpr int kInputs = 1;

  CONVPACK_PORTABLE PatchSums(LastPatch last, Start) : last(last) {}

  template <class Items>
  CONVPACK_PORTABLE void add(const Items& items) {
    items.for_each([&](const auto& patches, unsigned offset) {
      const double rows = offset >= last.offset ? last.rows : kPatchRows;
      CONVPACK_UNROLL
      for (int i = 0; i < Kind::kWidth; ++i) {
        const double mean = patches[0].element[i].mean;
        add_to(sums[i % Kind::kChannels],
               {rows * mean, rows * mean * mean + patches[0].element[i].spread});
      }
    });
  }

  CONVPACK_PORTABLE double2 totals(int channel) const { return sums[channel]; }

  LastPatch last;
  double2 sums[Kind::kChannels] = {};
};

struct SplitAdder {
  CONVPACK_PORTABLE double2 sums(int channel, int first_split, int step) const {
    constexpr int kInFlight = 10;
    double2 total{};
    for (int first = first_split; first < partial.splits; first += kInFlight * step) {
      double2 parts[kInFlight];
      CONVPACK_UNROLL
      for (int i = 0, split = first; i < kInFlight; ++i, split += step)
        parts[i] =
            split < partial.splits ? partial.load(split, channel, totals.channels) : double2{};
      CONVPACK_UNROLL
      for (const double2& part : parts) add_to(total, part);
    }
    return total;
  }

  CONVPACK_PORTABLE void store(int channel, double2 sums) const {
    const double2 own = totals.finished(sums);
    totals.type == DataType::kFloat64 ? totals.store<double>(channel, own.x, own.y)
                                      : totals.store<float>(channel, own.x, own.y);
  }

  PartialSums partial;
  ChannelTotals totals;
};

constexpr int kAdderWarps = 2;

// A warp for each channel.
__global__ void add_splits_kernel(const __grid_constant__ SplitAdder adder) {
  const int channel = blockIdx.x * kAdderWarps + threadIdx.y;
  cuda::wait_for_previous_kernel();
  if (channel >= adder.totals.channels) return;
  const double2 sums = add_in_warp(adder.sums(channel, threadIdx.x, 32));
  if (threadIdx.x == 0) adder.store(channel, sums);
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
    with_walk<T>(context, x, {x.data}, [&](const Walk& walk, auto kind) {
      partial = walk_once<Pass::kSum, MomentSums>(context, walk, kind, Summed{x.data});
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
    for (int c = 0; c < totals.channels; ++c) adder.store(c, adder.sums(c, 0, 1));
    return;
  }
  cuda::launch<add_splits_kernel>(
      {dim3(ceil_div(totals.channels, kAdderWarps)), dim3(32, kAdderWarps)}, *context.queue, adder);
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
  const LastPatch last{unsigned(count - 1) * channels, pixels - (count - 1) * kPatchRows};
  with_walk<Moments>(context, shape, {patches}, [&](const Walk& walk, auto kind) {
    add_splits(context, walk_once<Pass::kSum, PatchSums>(context, walk, kind, last),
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

}  // namespace convpack::direct
