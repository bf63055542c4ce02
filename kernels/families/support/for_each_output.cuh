// A kernel for any operator whose outputs can be computed one by one.
#pragma once

#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/sweep.h"
#include "kernels/problem/image.h"

namespace convpack::cuda {

template <class Output>
struct EachOutput {
  static constexpr int kThreads = 256;

  Output output;
  PixelIndexer indexer;
  Divisor inner;  // Runs in a pixel if the channels are adjacent in memory, or else all pixels.
  bool channels_adjacent;
  int width;
  int items;
  Sweep sweep;
};

template <class Output>
__global__ void __launch_bounds__(EachOutput<Output>::kThreads)
    each_output_kernel(const __grid_constant__ EachOutput<Output> each) {
  const int item = each.sweep(blockIdx.x) * blockDim.x + threadIdx.x;
  const auto [outer, inner] = each.inner.divide(item);
  const Pixel pixel = each.indexer(each.channels_adjacent ? outer : inner);
  wait_for_previous_kernel();
  if (item < each.items) each.output(pixel, (each.channels_adjacent ? inner : outer) * each.width);
}

// Calls `output(pixel, channel)` for every `width`th channel of every pixel of `y`.
template <class Output>
void for_each_output(const Image& y, int width, const Output& output, const Queue& queue) {
  using Each = EachOutput<Output>;
  const bool channels_adjacent = y.stride_c == 1;
  const int runs = ceil_div(y.c, width), items = runs * y.pixels();
  const int blocks = ceil_div(items, Each::kThreads);
  launch<each_output_kernel<Output>>(
      {dim3(blocks), dim3(Each::kThreads)}, queue,
      Each{output, PixelIndexer(y.h, y.w), Divisor(channels_adjacent ? runs : y.pixels()),
           channels_adjacent, width, items, Sweep::next(blocks)});
}

}  // namespace convpack::cuda
