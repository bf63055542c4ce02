// A layer norm reads each row once, into the registers of a few lanes.
#include "kernels/families/kernels.h"
#include "kernels/families/norm/runs.cuh"
#include "kernels/families/support/ptx.cuh"

namespace convpack::cuda {
namespace {

constexpr int kRowThreads = 128;

struct RowArguments {
  Standardization s;
  Sweep sweep;
};

// blockDim.x lanes share a row.
template <class T, int Runs, bool Adds>
__global__ void __launch_bounds__(kRowThreads)
    row_norm_kernel(const __grid_constant__ RowArguments a) {
  const Standardization& s = a.s;
  const int row = a.sweep(blockIdx.x) * blockDim.y + threadIdx.y, lanes = blockDim.x;
  const int own = min(row, s.x.n - 1), start = s.order.source_of(own) * s.x.stride_n;
  const auto channel_of = [&](int run) -> int { return (run * lanes + threadIdx.x) * kWidth; };
  if (threadIdx.y == 0) prefetch_to_l2(s.epilogue.table + min(threadIdx.x * 32, 2 * s.x.c - 1));
  wait_for_previous_kernel();

  const auto nearest_channel = [&](int run) { return min(channel_of(run), s.x.c - kWidth); };
  Run<T, kWidth> addends[Runs];
#pragma unroll
  for (int run = 0; Adds && run < Runs; ++run)
    addends[run] = Run<T, kWidth>::load(s.addend.at<const T>({own, 0, 0}, nearest_channel(run)));
  float values[Runs][kWidth];
  load_runs(values, s.x_type, s.x.data, [&](int run) { return start + nearest_channel(run); });
#pragma unroll
  for (int run = 0; Adds && run < Runs; ++run) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[run][i] += addends[run][i];
    const auto sums = Run<T, kWidth>::rounded(values[run]);
    if (row < s.x.n && channel_of(run) < s.x.c)
      sums.store(s.sums.at<T>({row, 0, 0}, channel_of(run)));
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[run][i] = sums[i];
  }
  const auto sum_of = [&](const auto& term) {
    float sum = 0;
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (i < s.channels - channel_of(run)) sum += term(values[run][i]);
      }
    }
    return sum_over_lanes(sum, lanes);
  };
  const float mean = sum_of([](float value) { return value; }) / s.channels;
  const float spread = sum_of([&](float value) { return (value - mean) * (value - mean); });
  const auto [center, factor] = s.factors_of({mean, spread}, s.channels);
#pragma unroll
  for (int run = 0; run < Runs; ++run) {
    if (row >= s.x.n || channel_of(run) >= s.x.c) return;
#pragma unroll
    for (float& value : values[run]) value = (value - center) * factor;
    s.epilogue.finish<T>(values[run], {row, 0, 0}, channel_of(run));
  }
}

template <class T, int Runs>
void launch_rows(const Standardization& s, int lanes, const Queue& queue) {
  const int rows = kRowThreads / lanes, blocks = ceil_div(s.x.n, rows);
  const LaunchShape shape{dim3(blocks), dim3(lanes, rows)};
  const RowArguments a{s, Sweep::next(blocks)};
  s.sums.data != nullptr ? launch<row_norm_kernel<T, Runs, true>>(shape, queue, a)
                         : launch<row_norm_kernel<T, Runs, false>>(shape, queue, a);
}

template <class T>
void normalize_rows(const Standardization& s, const Queue& queue) {
  // Several runs to a lane keep more loads in flight, where there are rows enough to fill the GPU.
  const int runs = s.x.c / kWidth;
  const int most = int64_t{s.x.n} * runs < queue.device.multiprocessors * 1024 ? 1 : 4;
  int lanes = std::min(runs, 2);
  while (lanes < 32 && lanes * most < runs) lanes *= 2;
  const int each = ceil_div(runs, lanes);
  each == 1   ? launch_rows<T, 1>(s, lanes, queue)
  : each <= 3 ? launch_rows<T, 3>(s, lanes, queue)
  : each == 4 ? launch_rows<T, 4>(s, lanes, queue)
              : launch_rows<T, Standardization::kMostRowChannels / kWidth / 32>(s, lanes, queue);
}

}  // namespace

void run(const Standardization& s, const Queue& queue) {
  if (!s.has_rows()) return normalize_images(s, queue);
  with_float_type(s.type, [&](auto element) { normalize_rows<decltype(element)>(s, queue); });
}

}  // namespace convpack::cuda
