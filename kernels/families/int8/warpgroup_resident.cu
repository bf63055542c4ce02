// An 8-bit layer whose filters fit in shared memory spends most of its time on the epilogue. So a
// block has as many warpgroups as its registers allow, and they hide each other's latency. Each
// loads tiles of its own, and takes them through the block's groups of filters.
#include "generated/wgmma.cuh"
#include "kernels/families/gemm_sm90/pipeline.cuh"
#include "kernels/families/int8/resident_results.cuh"
#include "kernels/families/support/launch.cuh"

namespace convpack::cuda {
namespace {

struct ResidentArguments {
  PixelMap x;
  Convolution conv;
  ResidentLayout layout;
  PixelIndexer pixels, squares;
  Overhangs overhangs;
  Divisor steps_per_tap, steps;
  Sweep sweep;
  int y_pixels, y_pitch, residual_pitch;
  uint32_t steps_at[ResidentLayout::kMaxSteps];  // In an operand's descriptor.
};

// Without a swizzle: for each 16 bytes of the depth, those of every filter of the group.
template <int Filters>
__device__ void load_filters(const ResidentArguments& a, uint32_t target) {
  const int lane = threadIdx.x % 32, half = lane / 16;
  const int pieces = a.layout.groups * Filters / 16 * a.layout.steps;
  for (int piece = threadIdx.x / 32; piece < pieces; piece += blockDim.x / 32) {
    const auto [sixteen, step] = a.steps.divide(piece);
    const auto [tap, part] = a.steps_per_tap.divide(step);
    const int column = 16 * sixteen + lane % 16, channel = part * kStepBytes + 16 * half;
    const int filter =
        blockIdx.x * a.layout.groups * Filters + ResidentResults<Filters>::filter_of_column(column);
    copy_global_to_shared<16, Fetch::kLines>(
        target + 16 * (((column / Filters * a.layout.steps + step) * 2 + half) * Filters +
                       column % Filters),
        static_cast<const char*>(a.conv.weights) +
            (filter * a.conv.filter_stride + tap * a.conv.x.c + channel),
        filter < a.conv.epilogue.y.c && channel < a.conv.x.c);
  }
}

template <int Filters>
__device__ void load_tables(const ResidentArguments& a, uint32_t memory) {
  const Epilogue& epilogue = a.conv.epilogue;
  const Requantization& bytes = epilogue.bytes;
  const auto* biases =
      reinterpret_cast<const float*>(bytes.edge_biases ? bytes.edge_biases : bytes.bias);
  const int entry = threadIdx.x % (a.layout.groups * Filters / 4) * 4;
  const int filter =
      blockIdx.x * a.layout.groups * Filters + ResidentResults<Filters>::filter_of_entry(entry);
  const int rows_at_once = blockDim.x / (a.layout.groups * Filters / 4);
  for (int row = threadIdx.x / (a.layout.groups * Filters / 4); row < a.layout.table_rows;
       row += rows_at_once) {
    copy_global_to_shared<16>(
        memory + a.layout.tables_at +
            4 * ((entry / Filters * a.layout.table_rows + row) * Filters + entry % Filters),
        (row < 2 ? epilogue.table + row * epilogue.y.c : biases + (row - 2) * epilogue.y.c) +
            filter,
        filter < epilogue.y.c);
  }
  const int byte = 16 * threadIdx.x;
  if (bytes.lookup != nullptr && byte < Requantization::kLookupBytes)
    copy_global_to_shared<16>(memory + a.layout.lookup_at + byte, bytes.lookup + byte, true);
}

__device__ Pixel corner_of(const ResidentArguments& a, int tile) {
  const auto [n, down, across] = a.squares(a.sweep(tile));
  return {n, down * ResidentTile::kSide, across * ResidentTile::kSide};
}

// One thread calls it.
__device__ void load_tile(const ResidentArguments& a, int tile, uint32_t target, Barrier filled) {
  const ResidentLayout& layout = a.layout;
  filled.arrive_expecting(layout.boxes * layout.box_rows * layout.box_columns * layout.slice_bytes);
  const auto each_slice = [&](const auto& load) {
#pragma unroll 1
    for (int slice = 0; slice < layout.slices; ++slice, target += layout.box_bytes)
      load(slice * layout.slice_bytes);
  };
  if (layout.tile.has_halo) {
    const Pixel origin = a.conv.window.origin(corner_of(a, tile));
    return each_slice([&](int channel) { load_box(target, a.x.map, filled, channel, origin); });
  }
  const int first = a.sweep(tile) * ResidentTile::kPixels;
  if (a.x.is_rows)
    return each_slice([&](int channel) { load_box(target, a.x.map, filled, channel, first); });
  const Window& window = a.conv.window;
  const Pixel origin = window.origin(a.pixels(first));
#pragma unroll 1
  for (int row = 0; row < window.h.size; ++row) {
#pragma unroll 1
    for (int column = 0; column < window.w.size; ++column) {
      each_slice([&](int channel) {
        load_taps(target, a.x.map, filled, channel, origin, window.tap({}, row, column));
      });
    }
  }
}

__device__ LaneRows rows_of(const ResidentArguments& a, int tile, int warp) {
  LaneRows rows{{-1, -1}};
  if (tile >= a.layout.tiles) return rows;
  const Image& y = a.conv.epilogue.y;
  const bool has_edges = a.conv.epilogue.bytes.edge_biases != nullptr;
  const int column = threadIdx.x % 32 / 4;
  if (a.layout.tile.has_halo) {
    const Pixel corner = corner_of(a, tile);
    const int h = corner.h + 2 * warp, w = corner.w + column;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (h + row < y.h && w < y.w) rows.pixel[row] = (corner.n * y.h + h + row) * y.w + w;
    }
    const Image& x = a.conv.x;
    const Pixel origin = a.conv.window.origin(corner);
    if (has_edges &&
        !(x.contains(origin.h, origin.w) &&
          x.contains(origin.h + a.layout.box_rows - 1, origin.w + a.layout.box_columns - 1))) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        rows.overhang[row] = a.overhangs.at({0, min(h + row, y.h - 1), min(w, y.w - 1)}, x);
    }
  } else {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int own = a.sweep(tile) * ResidentTile::kPixels + 16 * warp + 8 * row + column;
      if (own < a.y_pixels) rows.pixel[row] = own;
    }
    if (has_edges) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        rows.overhang[row] = a.overhangs.at(a.pixels(max(rows.pixel[row], 0)), a.conv.x);
    }
  }
  return rows;
}

// In runs of `Steps` while they last, and the rest in shorter ones.
template <class T, int Filters, int Steps = 9>
__device__ __forceinline__ void start_products(const ResidentArguments& a, int (&sums)[Filters / 2],
                                               uint64_t pixels, uint64_t filters, int step = 0) {
#pragma unroll 1
  for (; step + Steps <= a.layout.steps; step += Steps) {
    begin_products();
#pragma unroll
    for (int i = 0; i < Steps; ++i) {
      start_product(T{}, sums, moved_operand(pixels, a.steps_at[step + i]),
                    moved_operand(filters, (step + i) * Filters * kStepBytes / 16), true);
    }
    commit_products();
  }
  if constexpr (Steps > 1) start_products<T, Filters, Steps / 2>(a, sums, pixels, filters, step);
}

template <class T, int Filters>
__global__ void __launch_bounds__(128 * ResidentTile::warpgroups(Filters), 1)
    resident_kernel(const __grid_constant__ ResidentArguments a) {
  extern __shared__ __align__(1024) char swizzled_memory[];
  const ResidentLayout& layout = a.layout;
  const uint32_t memory = shared_address(swizzled_memory);
  // The shuffle tells the compiler that a warp agrees on this.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4;
  const uint32_t stages = memory + warpgroup * layout.stages * layout.stage_bytes;
  const Barrier filled = Barrier{memory + layout.barriers_at}[warpgroup * layout.stages];
  const int next_tile = layout.warpgroups * gridDim.y;
  const auto load_stage = [&](int stage, int tile) {
    // The warps take turns.
    if (warp % 4 == stage && tile < layout.tiles && elect_one())
      load_tile(a, tile, stages + stage * layout.stage_bytes, filled[stage]);
  };
  int tile = blockIdx.y + warpgroup * gridDim.y;

  if (threadIdx.x == 0) prefetch_map(a.x.map);
  if (threadIdx.x % 32 == 0 && warp % 4 < layout.stages) filled[warp % 4].initialize(1);
  publish_barriers();
  wait_for_weights(a.conv.has_constant_weights);
  load_filters<Filters>(a, memory + layout.filters_at);
  wait_for_previous_kernel();
  __syncwarp();
  if (warp % 4 < layout.stages) load_stage(warp % 4, tile + warp % 4 * next_tile);
  load_tables<Filters>(a, memory);
  commit_copies();
  ResidentResults<Filters> results(a.conv.epilogue, layout, swizzled_memory, a.y_pitch,
                                   a.residual_pitch);
  LaneRows rows = rows_of(a, tile, warp % 4);
  results.load_residuals(rows, 0);
  wait_for_copies<0>();
  fence_for_engines();
  __syncthreads();

  const int groups = min(
      layout.groups, ceil_div<int>(a.conv.epilogue.y.c, Filters) - int(blockIdx.x) * layout.groups);
  const uint64_t pixels =
      operand_at(stages, 16, layout.box_columns * layout.slice_bytes, layout.slice_bytes);
  const uint64_t filters = unswizzled_operand_at(memory + layout.filters_at, 16 * Filters);
  int stage = 0, parity = 0, group = 0;
#pragma unroll 1
  while (tile < layout.tiles) {
    int sums[Filters / 2];
    results.start_sums(sums, rows, group);
    if (group == 0) filled[stage].wait(parity);
    start_products<T, Filters>(
        a, sums, moved_operand(pixels, stage * layout.stage_bytes / 16),
        moved_operand(filters, group * layout.steps * (Filters * kStepBytes / 16)));
    const bool is_last = group + 1 == groups;
    const int next_group = is_last ? 0 : group + 1;
    const LaneRows next_rows = is_last ? rows_of(a, tile + next_tile, warp % 4) : rows;
    wait_for_products<0>();
#pragma unroll
    for (int& sum : sums) pin(sum);
    if (is_last) {
      synchronize_warpgroups<1>(warpgroup);
      load_stage(stage, tile + layout.stages * next_tile);
      if (++stage == layout.stages) stage = 0, parity ^= 1;
      tile += next_tile;
    }
    results.finish(sums, rows, group, next_rows, next_group);
    rows = next_rows, group = next_group;
  }
}

}  // namespace

void launch_resident(const ConvPlan& plan, const Convolution& conv, const Queue& queue) {
  static_assert(ResidentLayout::kMaxStages <= 4, "each stage has a warp that loads it");
  const ResidentLayout layout(plan, conv, queue.device);
  const Image& y = conv.epilogue.y;
  PixelMap x(conv, ResidentTile::kPixels, layout.slice_bytes);
  if (layout.tile.has_halo)
    x.map = map_of_rectangles(conv, layout.box_rows, layout.box_columns, layout.slice_bytes);
  ResidentArguments a{x,
                      conv,
                      layout,
                      PixelIndexer(y.h, y.w),
                      PixelIndexer(layout.tiles_down, layout.tiles_across),
                      Overhangs(conv.window),
                      Divisor(layout.steps_per_tap),
                      Divisor(layout.steps),
                      Sweep::next(layout.tiles),
                      y.pixels(),
                      pixel_pitch(y),
                      pixel_pitch(conv.epilogue.residual)};
  for (int step = 0; step < layout.steps; ++step)
    a.steps_at[step] = layout.step_at(step, conv.window) / 16;
  const LaunchShape shape{dim3(layout.filter_blocks, layout.pixel_blocks),
                          dim3(128 * layout.warpgroups), layout.bytes};
  with_byte_type(conv.type, [&](auto element) {
    using T = decltype(element);
    layout.tile.filters == 32   ? launch<resident_kernel<T, 32>>(shape, queue, a)
    : layout.tile.filters == 64 ? launch<resident_kernel<T, 64>>(shape, queue, a)
                                : launch<resident_kernel<T, 128>>(shape, queue, a);
  });
}

}  // namespace convpack::cuda
