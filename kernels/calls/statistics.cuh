#pragma once

#include "kernels/calls/channel_walk.cuh"

namespace convpack::calls {

// A thread sums distances from a value of its own, and the threads' sums meet in fp64. So a
// variance keeps its digits where the mean is far larger than the spread.
template <class T, int Width>
struct MomentSums {
  using Real = RealOf<T>;
  static constexpr int kInputs = 1;
  static constexpr bool kSums = true;

  template <class Problem>
  CONVPACK_PORTABLE MomentSums(const Problem& problem, Start start) {
    const auto run = Run<T, Width>::load(static_cast<const T*>(problem.x) + start.offset);
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i)
      pivot[i] = isfinite(Real(run.element[i])) ? Real(run.element[i]) : 0;
  }

  CONVPACK_PORTABLE void take(const Run<T, Width> (&x)[1], int) {
    ++count;
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) {
      const Real distance = Real(x[0].element[i]) - pivot[i];
      sum[i] += distance, squares[i] += distance * distance;
    }
  }

  CONVPACK_PORTABLE double total(int which, int i) const {
    const double all = double(pivot[i]) * count + sum[i];
    return which == 0 ? all : squares[i] + pivot[i] * (all + sum[i]);
  }

  Real pivot[Width], sum[Width] = {}, squares[Width] = {};
  int count = 0;
};

// `x` itself, or else a dense copy.
Array made_dense(Context& context, const Array& x);

}  // namespace convpack::calls
