// The weight gradient on Hopper, with the forward kernel's tensor maps and pipeline. A stage holds
// parts of 64 pixels by 64 columns or filters, which wgmma reads transposed.
#pragma once

#include "generated/wgmma.cuh"
#include "kernels/families/gemm_sm90/pipeline.cuh"
#include "kernels/families/gradient/arguments.cuh"
#include "kernels/families/support/launch.cuh"

namespace convpack::cuda {

struct WarpgroupGradientArguments {
  PixelMap x;
  CUtensorMap y;
  GemmArguments gemm;
  GradientGrid grid;
  Divisor parts_per_tap;
  int parts;  // Of all columns.
};

template <Arithmetic Kind, int TileIndex>
struct WarpgroupGradient {
  using Element = ElementOf<Kind>;
  static constexpr WarpgroupGradientTile kTile = kWarpgroupGradientTiles[TileIndex];
  static constexpr int kPixels = kTile.kPixels, kFilters = kTile.filters,
                       kWarpgroups = kTile.warpgroups;
  static constexpr int kThreads = kTile.threads(), kStages = kTile.stages,
                       kStageBytes = kTile.stage_bytes();
  static constexpr int kPartBytes = kPixels * kSliceBytes;
  static constexpr int kParts = kTile.columns / 64, kProducts = kParts / kWarpgroups;

  static_assert(sizeof(Element) == 2 && kStages <= Pipeline::kMaxStages);
  static_assert(kStages * kStageBytes + WarpgroupLayout::kBarrierBytes <= 227 * 1024);
};

// A lane for each part. Those beyond the problem are not loaded, and their sums are not stored.
template <class G>
__device__ void load_gradient_parts(const WarpgroupGradientArguments& a, const GradientPlace& place,
                                    Pipeline pipeline) {
  const int lane = threadIdx.x, first_part = place.column_tile * G::kParts;
  const int column_parts = min(G::kParts, a.parts - first_part),
            filter_parts = ceil_div(place.filters, 64);
  const auto [tap, part] = a.parts_per_tap.divide(first_part + lane);
  const Voxel step = WindowFetcher::step_of(a.x, tap);
  wait_for_previous_kernel();
  for (int pixel = place.first_pixel; pixel < place.end_pixel;
       pixel += G::kPixels, pipeline.advance()) {
    const WindowFetcher windows(a.x, a.gemm.indexer, pixel);
    const uint32_t target =
        shared_address(pipeline.memory) + pipeline.stage * G::kStageBytes + lane * G::kPartBytes;
    const Barrier filled = pipeline.filled[pipeline.stage];
    pipeline.drained[pipeline.stage].wait(pipeline.parity ^ 1);
    if (lane == 0) filled.arrive_expecting((column_parts + filter_parts) * G::kPartBytes);
    __syncwarp();
    if (lane < column_parts) {
      windows.fetch(target, filled, place.first_channel + 64 * part, step);
    } else if (in_range(lane - G::kParts, filter_parts)) {
      load_box(target, a.y, filled, place.first_filter + 64 * (lane - G::kParts), pixel);
    }
  }
}

template <class G>
__device__ void multiply_gradient_parts(const WarpgroupGradientArguments& a,
                                        const GradientPlace& place, Pipeline pipeline, int warp) {
  constexpr int kStepPixels = 16;
  const int lane = threadIdx.x % 32, own_part = warp / 4 * G::kProducts;
  const uint32_t memory = shared_address(pipeline.memory);
  const uint64_t columns = operand_at(memory + own_part * G::kPartBytes, G::kPartBytes);
  const uint64_t filters = operand_at(memory + G::kParts * G::kPartBytes, G::kPartBytes);
  float sums[G::kProducts][G::kFilters / 2] = {};
  int previous = -1;
#pragma unroll 1
  for (int pixel = place.first_pixel; pixel < place.end_pixel;
       pixel += G::kPixels, pipeline.advance()) {
    pipeline.filled[pipeline.stage].wait(pipeline.parity);
    begin_products();
#pragma unroll
    for (int row = 0; row < G::kPixels; row += kStepPixels) {
      const int offset = (pipeline.stage * G::kStageBytes + row * kSliceBytes) / 16;
#pragma unroll
      for (int i = 0; i < G::kProducts; ++i)
        start_transposed_product(typename G::Element{}, sums[i],
                                 columns + (offset + i * G::kPartBytes / 16), filters + offset, 1);
    }
    commit_products();
    wait_for_products<1>();
    if (lane == 0 && previous >= 0) pipeline.drained[previous].arrive();
    previous = pipeline.stage;
  }
  wait_for_products<0>();
  wait_for_previous_kernel();

  const int channels = a.gemm.group_channels.value(), first_filter = lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < G::kProducts; ++i) {
    const int index = place.column_tile * G::kParts + own_part + i;
    const auto [tap, part] = a.parts_per_tap.divide(index);
    const int channel = 64 * part + warp % 4 * 16 + lane / 4;
    float* target =
        partial_sums<float>(a.gemm, place) + first_filter * a.gemm.depth + tap * channels + channel;
#pragma unroll
    for (int k = 0; k < G::kFilters / 2; ++k) {
      pin(sums[i][k]);
      const int down = k / 2 % 2 * 8, filter = k / 4 * 8 + k % 2;
      if (index < a.parts && channel + down < channels && k / 4 * 8 < place.filters)
        target[filter * a.gemm.depth + down] = sums[i][k];
    }
  }
}

template <class G>
__global__ void __launch_bounds__(G::kThreads, 1)
    warpgroup_gradient_kernel(const __grid_constant__ WarpgroupGradientArguments a) {
  extern __shared__ __align__(1024) char swizzled_memory[];
  const Pipeline pipeline(swizzled_memory, G::kStages * G::kStageBytes, G::kStages);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x == 32) prefetch_map(a.x.map), prefetch_map(a.y);
  if (threadIdx.x < G::kStages) {
    pipeline.filled[threadIdx.x].initialize(1);
    pipeline.drained[threadIdx.x].initialize(4 * G::kWarpgroups);
  }
  publish_barriers();
  __syncthreads();
  const GradientPlace place = a.grid.place(a.gemm);
  if (warp == 0) load_gradient_parts<G>(a, place, pipeline);
  if (warp >= 4) multiply_gradient_parts<G>(a, place, pipeline, warp - 4);
}

template <Arithmetic Kind, ConvPath, int Tile>
void launch_warpgroup_gradient(const Convolution& conv, int splits, const Queue& queue) {
  using G = WarpgroupGradient<Kind, Tile>;
  const int parts_per_tap = ceil_div(conv.group_channels(), 64),
            parts = conv.taps() * parts_per_tap;
  const GradientGrid grid(conv, ceil_div(parts, G::kParts), G::kFilters, G::kPixels, splits);
  const WarpgroupGradientArguments arguments{
      PixelMap(conv, G::kPixels),    map_of_rows(conv.epilogue.y, conv.type, G::kPixels),
      gemm_arguments<G>(conv, 0, 1), grid,
      Divisor(parts_per_tap),        parts};
  launch<warpgroup_gradient_kernel<G>>(
      {grid.blocks, dim3(G::kThreads),
       G::kStages * G::kStageBytes + WarpgroupLayout::kBarrierBytes},
      queue, arguments);
}

}  // namespace convpack::cuda
