// A softmax over adjacent elements, so few that each of some lanes holds one run of them.
#include "kernels/families/norm/short_softmax.h"
#include "kernels/families/support/grid_runs.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kThreads = 128, kItems = 2, kWidth = Reducing::kWidth, kRank = 3;

struct SoftmaxArguments {
  Reducing r;
  RunWriter writer;
  Sweep sweep;
};

// A row of the block has the lanes of one result.
template <class T>
__global__ void __launch_bounds__(kThreads)
    short_softmax_kernel(const __grid_constant__ SoftmaxArguments a) {
  const Reducing& r = a.r;
  const int column = threadIdx.x * kWidth;
  const bool has_columns = column < r.columns;
  Run<T, kWidth> runs[kItems];
  int targets[kItems];
  bool exists[kItems];
  wait_for_previous_kernel();
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int item = (a.sweep(blockIdx.x) * kItems + i) * blockDim.y + threadIdx.y;
    const auto position = r.outer.at<kRank>(item);
    exists[i] = has_columns && item < r.outer.items, targets[i] = position.along(r.y_strides);
    runs[i] = Run<T, kWidth>::load_or_zero(
        static_cast<const T*>(r.x.data) + (position.along(r.x_strides) + column), exists[i]);
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    float values[kWidth], top = -INFINITY, sum = 0;
#pragma unroll
    for (int j = 0; j < kWidth; ++j)
      top = larger(top, values[j] = value_of(runs[i], j, r.x.format));
    if (!has_columns) top = -INFINITY;
    for (int distance = blockDim.x / 2; distance > 0; distance /= 2)
      top = larger(top, __shfl_xor_sync(~0u, top, distance));
#pragma unroll
    for (float& value : values)
      sum += value = sizeof(T) == 4 ? expf(value - top) : __expf(value - top);
    if (!has_columns) sum = 0;
    for (int distance = blockDim.x / 2; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(~0u, sum, distance);
    const float share = 1 / sum;
#pragma unroll
    for (float& value : values) value *= share;
    if (exists[i])
      a.writer.store<kWidth>(static_cast<T*>(r.y.data) + (targets[i] + column), values);
  }
}

}  // namespace

bool launch_short_softmax(const Reducing& r, const Queue& queue) {
  const DataType type = r.y.format.type;
  if (r.reducer != Reducer::kSoftmax || r.inner.rank != 1 || r.inner.items > 32 ||
      r.outer.rank > kRank || !r.x.has_runs || !r.y.has_runs || !are_alike(r.x.format.type, type) ||
      !RunWriter::suits(r.y.format) || (is_integer(type) && size_of(type) > 1)) {
    return false;
  }
  int lanes = 1;
  while (lanes < r.inner.items) lanes *= 2;
  const int blocks = ceil_div(r.outer.items, kItems * kThreads / lanes);
  const auto launch_for = [&](auto element) {
    launch<short_softmax_kernel<decltype(element)>>(
        {dim3(blocks), dim3(lanes, kThreads / lanes)}, queue,
        SoftmaxArguments{r, RunWriter(r.y.format), Sweep::next(blocks)});
  };
  is_integer(type) ? launch_for(uint8_t{}) : with_float_type(type, launch_for);
  return true;
}

}  // namespace convpack::cuda
