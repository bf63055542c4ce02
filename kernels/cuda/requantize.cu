#include "kernels/cuda/kernels.h"
#include "kernels/cuda/support/for_each_output.cuh"

namespace convpack::cuda {
namespace {

constexpr int kLanes = 8, kMostSharers = 128;

// A block takes kLanes runs of channels of one image, and its rows share the pixels.
template <int Width>
__global__ void __launch_bounds__(kLanes* kMostSharers)
    whole_image_kernel(const __grid_constant__ RequantizedOutput<Width> output) {
  __shared__ Run<float, Width> partial[kMostSharers][kLanes];
  const Requantizing& r = output.r;
  const Image& x = r.x.image;
  const int blocks = ceil_div(x.c, kLanes * Width), pixels = x.h * x.w;
  const int n = blockIdx.x / blocks, channel = (blockIdx.x % blocks * kLanes + threadIdx.x) * Width;
  PoolTotal<Width> total(r.reduction);
  wait_for_previous_kernel();
  for (int i = threadIdx.y; i < pixels && channel < x.c; i += blockDim.y) {
    float values[Width];
    r.x.read(values, {n, i / x.w, i % x.w}, channel, x.c);
    total.include(values);
  }
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y / half == 1)
      partial[threadIdx.y][threadIdx.x] = Run<float, Width>::rounded(total.value);
    __syncthreads();
    if (threadIdx.y < half) total.include(partial[threadIdx.y + half][threadIdx.x]);
  }
  if (threadIdx.y > 0 || channel >= x.c) return;
#pragma unroll
  for (float& value : total.value) value /= r.reduction == Reduction::kMax ? 1 : pixels;
  output.store(total.value, {n, 0, 0}, channel);
}

template <int Width>
void launch_runs(const Requantizing& r, const Queue& queue) {
  const Image& x = r.x.image;
  const bool is_whole = r.operation == r.kPool && r.window.h.size == x.h &&
                        r.window.w.size == x.w && !r.window.has_padding() &&
                        r.y.image.pixels() == x.n;
  if (!is_whole) return for_each_output(r.y.image, Width, RequantizedOutput<Width>{r}, queue);
  int sharers = 4;
  while (sharers < kMostSharers && 8 * sharers < x.h * x.w) sharers *= 2;
  launch<whole_image_kernel<Width>>(
      {dim3(x.n * ceil_div(x.c, kLanes * Width)), dim3(kLanes, sharers)}, queue,
      RequantizedOutput<Width>{r});
}

}  // namespace

void requantize(const Requantizing& r, const Queue& queue) {
  if (r.y.image.has_runs_of(4 * size_of(r.y.type), r.y.type)) return launch_runs<4>(r, queue);
  bits_of(r.y.type) == 4 ? launch_runs<2>(r, queue) : launch_runs<1>(r, queue);
}

}  // namespace convpack::cuda
