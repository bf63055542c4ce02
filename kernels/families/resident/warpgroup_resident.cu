// For layers whose filters fit in shared memory, which spend much of their time on the epilogue. A
// block has as many warpgroups as there is room for, and they hide each other's latency. Each loads
// tiles of its own. The filters are the rows of a product and the pixels its columns, so that even
// 64 filters keep the tensor cores busy.
#include "kernels/families/resident/warpgroup.cuh"

namespace convpack::cuda {
namespace {

template <class T, int Pixels, int Layers, bool HasShortcut>
__global__ void __launch_bounds__(128 * ResidentTile::warpgroups(Pixels), 1)
    resident_kernel(const __grid_constant__ ResidentArguments a) {
  extern __shared__ __align__(1024) char swizzled_memory[];
  // The shuffle tells the compiler that a warp agrees on this.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  ResidentWarpgroup<T, Pixels, HasShortcut> warpgroup(a, swizzled_memory, warp, Layers);
  if constexpr (Layers == 1) {
    warpgroup.run_layer();
  } else {
    warpgroup.run_both_layers();
  }
}

template <class T, int Layers, bool HasShortcut = false>
void launch_tile(const LaunchShape& shape, const ResidentArguments& a, const Queue& queue) {
  a.layout.tile.pixels == 64
      ? launch<resident_kernel<T, 64, Layers, HasShortcut>>(shape, queue, a)
      : launch<resident_kernel<T, 128, Layers, HasShortcut>>(shape, queue, a);
}

}  // namespace

void launch_resident(const ConvPlan& plan, const Convolution& conv, const Queue& queue) {
  const ResidentLayout layout(plan, conv, queue.device);
  const Image& y = conv.epilogue.y;
  const auto& [h, w] = conv.window;
  const NextLayer* next = conv.next();
  const Shortcut* shortcut = conv.shortcut();
  ResidentArguments a{ResidentMaps(layout, conv),
                      layout,
                      conv.window,
                      shortcut ? shortcut->window : Window{},
                      {conv.epilogue, next ? next->epilogue : Epilogue{},
                       shortcut ? shortcut->epilogue : Epilogue{}},
                      PixelIndexer(y.h, y.w),
                      PixelIndexer(layout.tiles_down, layout.tiles_across),
                      Divisor(layout.box_columns),
                      Sweep::next(layout.tiles),
                      {0, int(h.inputs_for(layout.tile.pixels / ResidentTile::kColumns)) - 1,
                       int(w.inputs_for(ResidentTile::kColumns)) - 1},
                      conv.x.h,
                      conv.x.w,
                      conv.has_constant_weights,
                      conv.pads_with_zero_point(),
                      !next || !next->reads_alone};
  for (int layer = 0; layer < kResidentLayers; ++layer) {
    for (int step = 0; step < layout.filters[layer].steps; ++step) {
      const auto [filters, pixels] = layout.step_at(layer, step, conv.window);
      a.steps[layout.filters[layer].first_step + step] = {filters / 16, pixels / 16};
    }
  }
  const LaunchShape shape{dim3(layout.filter_blocks, conv.groups, layout.pixel_blocks),
                          dim3(128 * layout.warpgroups), layout.bytes};
  const auto launch_in = [&](auto element) {
    using T = decltype(element);
    if constexpr (kIsByte<T>) {
      if (shortcut)
        return next ? launch_tile<T, 2, true>(shape, a, queue)
                    : launch_tile<T, 1, true>(shape, a, queue);
    }
    next ? launch_tile<T, 2>(shape, a, queue) : launch_tile<T, 1>(shape, a, queue);
  };
  is_half(conv.type) ? with_half_type(conv.type, launch_in) : with_byte_type(conv.type, launch_in);
}

}  // namespace convpack::cuda
