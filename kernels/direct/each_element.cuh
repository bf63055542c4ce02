// Runs a function for each element of a volume, on the GPU or on the CPU.
#pragma once

#include "kernels/direct/context.h"
#include "kernels/families/support/launch.cuh"
#include "kernels/problem/volume.h"

namespace convpack::direct {

// Counts every `width`th channel of each voxel, as nearly as it can in the order of memory.
class ElementIndexer {
 public:
  struct Element {
    Voxel voxel;
    int channel;
  };

  ElementIndexer(const Volume& volume, int width)
      : items(volume.voxels() * (volume.c / width)),
        n_(volume.n),
        c_(volume.c / width),
        d_(volume.d),
        h_(volume.h),
        w_(volume.w),
        width_(width),
        channels_last_(volume.stride_c == 1),
        batch_last_(!channels_last_ && volume.stride_n == 1) {}

  CONVPACK_PORTABLE Element operator()(int index) const {
    const auto take = [&](const Divisor& size) {
      const auto [rest, own] = size.divide(index);
      index = rest;
      return own;
    };
    const int first = channels_last_ ? take(c_) : batch_last_ ? take(n_) : 0;
    const int w = take(w_), h = take(h_), d = take(d_);
    const int c = channels_last_ ? first : take(c_);
    return {{batch_last_ ? first : index, d, h, w}, c * width_};
  }

  int items;

 private:
  Divisor n_, c_, d_, h_, w_;
  int width_;
  bool channels_last_, batch_last_;
};

template <class Function>
struct EachElement {
  static constexpr int kThreads = 256;

  CONVPACK_PORTABLE void operator()(int item) const {
    const auto [voxel, channel] = indexer(item);
    function(voxel, channel);
  }

  ElementIndexer indexer;
  Function function;
};

template <class Function>
__global__ void __launch_bounds__(EachElement<Function>::kThreads)
    each_element_kernel(const __grid_constant__ EachElement<Function> each) {
  const int item = blockIdx.x * blockDim.x + threadIdx.x;
  cuda::wait_for_previous_kernel();
  if (item < each.indexer.items) each(item);
}

// Calls `function(voxel, channel)`.
template <class Function>
void for_each_element(const Context& context, const Volume& volume, const Function& function,
                      int width = 1) {
  if (volume.voxels() == 0) return;
  const EachElement<Function> each{ElementIndexer(volume, width), function};
  if (context.queue == nullptr) {
    for (int item = 0; item < each.indexer.items; ++item) each(item);
    return;
  }
  cuda::launch<each_element_kernel<Function>>(
      {dim3(ceil_div(each.indexer.items, each.kThreads)), dim3(each.kThreads)}, *context.queue,
      each);
}

}  // namespace convpack::direct
