// For layers whose filters fit in shared memory, which spend much of their time on the epilogue. A
// block has as many warpgroups as there is room for, and they hide each other's latency. Each loads
// tiles of its own. The filters are the rows of a product and the pixels its columns, so that even
// 64 filters keep the tensor cores busy.
#include "generated/wgmma.cuh"
#include "kernels/families/resident/results.cuh"
#include "kernels/families/resident/transfers.cuh"
#include "kernels/families/support/launch.cuh"

namespace convpack::cuda {
namespace {

// From `step` on, in runs of `Steps` while they last, and then in shorter ones.
template <class T, int Steps, class Sums>
__device__ __forceinline__ void start_steps(const ResidentArguments& a, Sums& sums,
                                            uint64_t filters, uint64_t pixels, int step) {
#pragma unroll 1
  for (; step + Steps <= a.layout.steps; step += Steps) {
    begin_products();
#pragma unroll
    for (int i = 0; i < Steps; ++i) {
      const ResidentLayout::Step& own = a.steps[step + i];
      start_product(WeightOf<T>{}, T{}, sums, moved_operand(filters, own.filters),
                    moved_operand(pixels, own.pixels), true);
    }
    commit_products();
  }
  if constexpr (Steps > 1) {
    if (step < a.layout.steps) start_steps<T, (Steps - 1) / 2>(a, sums, filters, pixels, step);
  }
}

template <class T, int Pixels>
__global__ void __launch_bounds__(128 * ResidentTile::warpgroups(Pixels), 1)
    resident_kernel(const __grid_constant__ ResidentArguments a) {
  extern __shared__ __align__(1024) char swizzled_memory[];
  const ResidentLayout& layout = a.layout;
  const uint32_t memory = shared_address(swizzled_memory);
  // The shuffle tells the compiler that a warp agrees on these.
  const int block_warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int warpgroup = block_warp / 4, warp = block_warp % 4;
  const int stages_at = warpgroup * layout.stages * layout.stage_bytes;
  const uint32_t patches =
      memory + layout.patches_at + warpgroup * layout.patches * layout.patch_bytes;
  const Barrier has_filters{memory + layout.barriers_at};
  const Barrier filled = has_filters[1 + warpgroup * ResidentLayout::kBarriers];
  const Barrier delivered = filled[ResidentLayout::kMaxStages];
  const bool has_residual = layout.patches > 1;
  const int tile_step = layout.warpgroups * gridDim.z;
  const int passes =
      min(layout.passes, ceil_div(a.group_filters - first_filter_of(a, 0), ResidentTile::kFilters));
  int tile = blockIdx.z + warpgroup * gridDim.z;

  // Its first warp moves a warpgroup's patches, and its second the pixels.
  const auto load_stage = [&](int stage, int tile) {
    if (warp == 1 && tile < layout.tiles && elect_one())
      load_tile<T>(a, tile, memory + stages_at + stage * layout.stage_bytes, filled[stage]);
  };
  if (threadIdx.x <= layout.warpgroups * ResidentLayout::kBarriers)
    has_filters[threadIdx.x].initialize(1);
  if (threadIdx.x == 32) prefetch_map(a.maps.x), prefetch_map(a.maps.y);
  if (threadIdx.x == 64 && has_residual) prefetch_map(a.maps.residual);
  publish_barriers();
  __syncthreads();
  if (block_warp == 3) {
    wait_for_weights(a.has_constant_weights);
    if (elect_one()) load_filters<T>(a, passes, memory + layout.filters_at, has_filters);
    if (threadIdx.x % 32 < 2 * passes) {
      const int filter =
          blockIdx.y * a.group_filters + first_filter_of(a, 0) + threadIdx.x % 32 * 32;
      for (int row = 0; row < 2 && filter < a.epilogue.y.c; ++row)
        prefetch_to_l2(a.epilogue.table + row * a.epilogue.y.c + filter);
    }
  }
  wait_for_previous_kernel();
  load_stage(0, tile);
  if (warp == 0 && has_residual && tile < layout.tiles && elect_one())
    load_residual(a, tile, 0, patches, delivered);
  if (kIsByte<T> && a.epilogue.bytes.lookup != nullptr) {
    copy_lookup(swizzled_memory + layout.lookup_at, a.epilogue.bytes.lookup);
    __syncthreads();
  }
  has_filters.wait(0);
  // It would have held up what is needed first.
  if (layout.stages > 1) load_stage(1, tile + tile_step);

  const int slice = layout.slice_bytes;
  const uint64_t filters = operand_at(memory + layout.filters_at, 16, 8 * slice, slice);
  const uint64_t pixels = operand_at(memory + stages_at, 16, layout.box_columns * slice, slice);
  const int group_start = blockIdx.y * a.group_filters;
  int stage = 0, parity = 0, pass = 0;
#pragma unroll 1
  for (int count = 0; tile < layout.tiles; ++count) {
    // A warp keeps to one quarter of a multiprocessor. So where filters are few, every other
    // warpgroup has them in the second half of its rows, and drops what lies before them.
    const int first_filter = first_filter_of(a, pass);
    const int idle_warps = a.group_filters - first_filter <= 32 ? warpgroup % 2 * 2 : 0;
    const int own_warp = (warp - idle_warps) & 3;
    const ResidentResults<T, Pixels> results(a.epilogue, group_start + first_filter + 16 * own_warp,
                                             group_start + a.group_filters);
    if (pass == 0) {
      filled[stage].wait(parity);
      if (kIsByte<T> && a.pads_with_zero_point &&
          pad_with_zero_point(a, tile, swizzled_memory + stages_at + stage * layout.stage_bytes)) {
        fence_for_engines();
        synchronize_warpgroups<1>(warpgroup);
      }
    }
    __syncwarp();
    SumOf<T> sums[Pixels / 2];
    const uint64_t own_filters =
        moved_operand(filters, pass * layout.pass_bytes / 16 - idle_warps * slice);
    const uint64_t own_pixels = moved_operand(pixels, stage * layout.stage_bytes / 16);
    begin_products();
    start_first_product(WeightOf<T>{}, T{}, sums, own_filters, own_pixels);
    commit_products();
    start_steps<T, 8>(a, sums, own_filters, own_pixels, 1);

    const bool is_last = pass + 1 == passes;
    const int next_tile = is_last ? tile + tile_step : tile, next_pass = is_last ? 0 : pass + 1;
    const int patch = has_residual ? count % 2 : 0;
    if (warp == 0 && elect_one()) {
      wait_for_stores();
      if (has_residual && next_tile < layout.tiles) {
        load_residual(a, next_tile, next_pass, patches + (patch ^ 1) * layout.patch_bytes,
                      delivered[patch ^ 1]);
      }
    }
    __syncwarp();
    wait_for_products<0>();
#pragma unroll
    for (auto& sum : sums) pin(sum);
    if (is_last || !has_residual) synchronize_warpgroups<1>(warpgroup);
    if (is_last) {
      load_stage(stage, tile + layout.stages * tile_step);
      if (++stage == layout.stages) stage = 0, parity ^= 1;
    }

    if (has_residual) delivered[patch].wait(count / 2 % 2);
    __syncwarp();
    results.finish(sums, patches + patch * layout.patch_bytes, own_warp, memory + layout.lookup_at);
    fence_for_engines();
    synchronize_warpgroups<1>(warpgroup);
    if (warp == 0 && elect_one()) store_patch(a, tile, pass, patches + patch * layout.patch_bytes);
    tile = next_tile, pass = next_pass;
  }
  // Shared memory must outlive the engine's reads.
  if (warp == 0 && elect_one()) wait_for_stores();
}

}  // namespace

void launch_resident(const ConvPlan& plan, const Convolution& conv, const Queue& queue) {
  const ResidentLayout layout(plan, conv, queue.device);
  const Image& y = conv.epilogue.y;
  ResidentArguments a{
      ResidentMaps(layout, conv),
      layout,
      conv.window,
      conv.epilogue,
      PixelIndexer(y.h, y.w),
      PixelIndexer(layout.tiles_down, layout.tiles_across),
      Divisor(layout.box_columns),
      Sweep::next(layout.tiles),
      {0, int(conv.window.h.inputs_for(layout.tile.pixels / ResidentTile::kColumns)) - 1,
       int(conv.window.w.inputs_for(ResidentTile::kColumns)) - 1},
      conv.x.h,
      conv.x.w,
      conv.group_filters(),
      conv.has_constant_weights,
      conv.epilogue.bytes.x_zero_point != 0 && conv.window.has_padding()};
  for (int step = 0; step < layout.steps; ++step) {
    const auto [filters, pixels] = layout.step_at(step, conv.window);
    a.steps[step] = {filters / 16, pixels / 16};
  }
  const LaunchShape shape{dim3(layout.filter_blocks, conv.groups, layout.pixel_blocks),
                          dim3(128 * layout.warpgroups), layout.bytes};
  const auto launch_in = [&](auto element) {
    using T = decltype(element);
    layout.tile.pixels == 64 ? launch<resident_kernel<T, 64>>(shape, queue, a)
                             : launch<resident_kernel<T, 128>>(shape, queue, a);
  };
  is_half(conv.type) ? with_half_type(conv.type, launch_in) : with_byte_type(conv.type, launch_in);
}

}  // namespace convpack::cuda
