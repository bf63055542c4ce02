#pragma once

#include "kernels/calls/channel_walk.cuh"

namespace convpack::calls {

// Where two sums of each channel go. With a `count`, they become a mean and a variance.
struct ChannelTotals {
  int channels;
  DataType type;
  void *first, *second;
  int count = 0;
};

void add_splits(const Context& context, PartialSums partial, const ChannelTotals& totals);

// Of each channel's values, and of their squares. `x` is dense.
PartialSums sum_moments(Context& context, const Array& x);

// `x` itself, or else a dense copy.
Array made_dense(Context& context, const Array& x);

}  // namespace convpack::calls
