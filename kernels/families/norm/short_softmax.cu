// A softmax over adjacent elements, so few that the lanes of a warp hold them all.
#include "kernels/families/norm/short_softmax.h"
#include "kernels/families/support/grid_runs.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kThreads = 128, kMostRuns = 4, kWidth = Reducing::kWidth, kRank = 3;

struct SoftmaxArguments {
  Reducing r;
  RunWriter writer;
  Sweep sweep;
};

// A row of the block has the lanes of `Items` results, and each lane `Runs` runs of each.
template <class T, int Items, int Runs>
__global__ void __launch_bounds__(kThreads)
    short_softmax_kernel(const __grid_constant__ SoftmaxArguments a) {
  const Reducing& r = a.r;
  const auto column_of = [](int run) -> int { return (run * 32 + threadIdx.x) * kWidth; };
  const auto fill_beyond_row = [&](float (&values)[Runs* kWidth], float fill) {
    if (column_of(Runs - 1) + kWidth <= r.columns) return;
#pragma unroll
    for (int j = 0; j < Runs * kWidth; ++j) {
      if (column_of(j / kWidth) + j % kWidth >= r.columns) values[j] = fill;
    }
  };
  Run<T, kWidth> runs[Items][Runs];
  int targets[Items];
  bool exists[Items];
  wait_for_previous_kernel();
#pragma unroll
  for (int i = 0; i < Items; ++i) {
    const int item = (a.sweep(blockIdx.x) * Items + i) * blockDim.y + threadIdx.y;
    const auto position = r.outer.at<kRank>(item);
    exists[i] = item < r.outer.items, targets[i] = position.along(r.y_strides);
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      runs[i][run] = Run<T, kWidth>::load_or_zero(
          static_cast<const T*>(r.x.data) + (position.along(r.x_strides) + column_of(run)),
          exists[i] && column_of(run) < r.columns);
    }
  }
#pragma unroll
  for (int i = 0; i < Items; ++i) {
    float values[Runs * kWidth], top = -INFINITY, sum = 0;
#pragma unroll
    for (int j = 0; j < Runs * kWidth; ++j)
      values[j] = value_of(runs[i][j / kWidth], j % kWidth, r.x.format);
    fill_beyond_row(values, -INFINITY);
#pragma unroll
    for (float value : values) top = larger(top, value);
    for (int distance = blockDim.x / 2; distance > 0; distance /= 2)
      top = larger(top, __shfl_xor_sync(~0u, top, distance));
#pragma unroll
    for (float& value : values)
      sum += value = sizeof(T) == 4 ? expf(value - top) : __expf(value - top);
    for (int distance = blockDim.x / 2; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(~0u, sum, distance);
    const float share = 1 / sum;
#pragma unroll
    for (float& value : values) value *= share;
    fill_beyond_row(values, 0);  // They are NaN in a row that is wholly masked.
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      T* target = static_cast<T*>(r.y.data) + (targets[i] + column_of(run));
      if (exists[i] && column_of(run) < r.padded_columns)
        a.writer.store<kWidth>(target, values + run * kWidth);
    }
  }
}

template <class T, int Items, int Runs>
void launch_with(const Reducing& r, const Queue& queue) {
  int lanes = 1;
  while (lanes < std::min(r.inner.items, 32)) lanes *= 2;
  const int blocks = ceil_div(r.outer.items, Items * kThreads / lanes);
  launch<short_softmax_kernel<T, Items, Runs>>(
      {dim3(blocks), dim3(lanes, kThreads / lanes)}, queue,
      SoftmaxArguments{r, RunWriter(r.y.format), Sweep::next(blocks)});
}

}  // namespace

bool launch_short_softmax(const Reducing& r, const Queue& queue) {
  const DataType type = r.y.format.type;
  if (r.reducer != Reducer::kSoftmax || r.inner.rank != 1 || r.inner.items > 32 * kMostRuns ||
      r.outer.rank > kRank || !r.x.has_runs || !r.y.has_runs || !are_alike(r.x.format.type, type) ||
      !RunWriter::suits(r.y.format) || (is_integer(type) && size_of(type) > 1)) {
    return false;
  }
  const auto launch_for = [&](auto element) {
    using T = decltype(element);
    r.inner.items <= 32 ? launch_with<T, 2, 1>(r, queue) : launch_with<T, 1, kMostRuns>(r, queue);
  };
  is_integer(type) ? launch_for(uint8_t{}) : with_float_type(type, launch_for);
  return true;
}

}  // namespace convpack::cuda
