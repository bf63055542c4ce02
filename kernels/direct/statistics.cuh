#pragma once

#include "kernels/direct/channel_walk.cuh"

namespace convpack::direct {

// A thread sums distances from a value of its own, and the threads' sums meet in fp64. So a
// variance keeps its digits where the mean is far larger than the spread.
template <class Kind>
struct MomentSums {
  using T = typename Kind::Element;
  using Real = RealOf<T>;
  static constexpr int kInputs = 1, kWidth = Kind::kWidth, kChannels = Kind::kChannels;

  template <class Problem>
  CONVPACK_PORTABLE MomentSums(const Problem& problem, Start start) {
    const auto run = Run<T, kChannels>::load(static_cast<const T*>(problem.x) + start.offset);
    CONVPACK_UNROLL
    for (int i = 0; i < kChannels; ++i)
      pivot[i] = isfinite(Real(run.element[i])) ? Real(run.element[i]) : 0;
  }

  template <class Items>
  CONVPACK_PORTABLE void add(const Items& items) {
    items.for_each([&](const auto& x, unsigned) {
      count += kWidth / kChannels;
      CONVPACK_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const Real distance = Real(x[0].element[i]) - pivot[i % kChannels];
        sums[i] += distance, squares[i] += distance * distance;
      }
    });
  }

  CONVPACK_PORTABLE double2 totals(int channel) const {
    const double sum = Kind::total(sums, channel), all = double(pivot[channel]) * count + sum;
    return {all, Kind::total(squares, channel) + pivot[channel] * (all + sum)};
  }

  Real pivot[kChannels], sums[kWidth] = {}, squares[kWidth] = {};
  int count = 0;
};

// `x` itself, or else a dense copy.
Array made_dense(Context& context, const Array& x);

}  // namespace convpack::direct
