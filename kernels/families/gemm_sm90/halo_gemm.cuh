// A convolution without strides that loads each tile of x once, with its halo, and not once for
// each tap. A product is 8 by 8 pixels, and a tap only moves its start in shared memory: the
// swizzle depends on the address alone. Two teams of one warpgroup take turns, as in
// warpgroup_gemm.cuh.
#pragma once

#include "generated/registry.h"
#include "generated/wgmma.cuh"
#include "kernels/families/gemm_sm90/halo_layout.h"
#include "kernels/families/gemm_sm90/warp_epilogue.cuh"
#include "kernels/families/support/launch.cuh"

namespace convpack::cuda {

struct HaloArguments {
  HaloMaps maps;
  HaloLayout layout;
  PixelIndexer tiles;
  Overhangs overhangs;
  GemmArguments gemm;
};

struct HaloPlace : BlockPlace {
  Pixel corner;
};

template <Arithmetic Kind, int TileIndex>
struct HaloGemm {
  using Element = ElementOf<Kind>;
  using Sum = SumOf<Element>;
  using Arguments = HaloArguments;
  using Place = HaloPlace;

  static constexpr WarpgroupHaloTile kTile = kWarpgroupHaloTiles[TileIndex];
  static constexpr int kRows = kTile.rows, kColumns = kTile.columns, kFilters = kTile.filters;
  static constexpr int kPixels = kRows * kColumns, kProducts = kPixels / 64, kAcross = kColumns / 8;
  static constexpr int kWarpgroups = 1, kTeams = 2, kThreads = 384;
  static constexpr int kSliceChannels = kSliceBytes / sizeof(Element),
                       kSlotBytes = kFilters * kSliceBytes;
  static constexpr bool kTradesRegisters = kProducts * kFilters / 2 >= 128;

  static __device__ Place place_of(const Arguments& a, int tile) {
    const auto [pixel_tile, filter_tile] = a.gemm.filter_tiles.divide(tile);
    const auto [n, down, across] = a.tiles(a.gemm.sweep(pixel_tile));
    const int first_filter = filter_tile * kFilters;
    return {{0, 0, first_filter, min(kFilters, a.gemm.group_filters - first_filter)},
            {n, down * kRows, across * kColumns}};
  }

  // A warp has two rows of a product.
  static __device__ Pixel patch_of(const Place& place, int product, int warp) {
    return {place.corner.n, place.corner.h + product / kAcross * 8 + warp % 4 * 2,
            place.corner.w + product % kAcross * 8};
  }
};

// The slots of the filters, which go round unless they are loaded only once.
struct FilterRing {
  __device__ FilterRing(const Pipeline& pipeline, const HaloLayout& layout)
      : filled{pipeline.filled.address + WarpgroupLayout::kBarrierBytes},
        drained(filled[HaloLayout::kMaxSlots]),
        first(shared_address(pipeline.memory) + layout.slots_at),
        slots(layout.slots),
        flip(!layout.keeps_filters) {}

  __device__ void advance() {
    if (++slot == slots) slot = 0, parity ^= flip;
  }

  __device__ void skip(int count) {
    parity ^= (slot + count) / slots & flip;
    slot = (slot + count) % slots;
  }

  Barrier filled, drained;
  uint32_t first;
  int slots, flip;
  int slot = 0, parity = 0;
};

template <class G>
__device__ void load_halos(const HaloArguments& a, Pipeline pipeline) {
  for (int tile = blockIdx.x; tile < a.layout.tiles; tile += gridDim.x) {
    const Pixel origin = a.gemm.conv.window.origin(G::place_of(a, tile).corner);
    if (tile == blockIdx.x) wait_for_previous_kernel();
    for (int slice = 0; slice < a.layout.slices; ++slice, pipeline.advance()) {
      const Barrier filled = pipeline.filled[pipeline.stage];
      pipeline.drained[pipeline.stage].wait(pipeline.parity ^ 1);
      filled.arrive_expecting(a.layout.rows * a.layout.columns * kSliceBytes);
      load_box(shared_address(pipeline.memory) + pipeline.stage * a.layout.stage_bytes, a.maps.x,
               filled, slice * G::kSliceChannels, origin);
    }
  }
}

template <class G>
__device__ void load_filters(const HaloArguments& a, FilterRing ring) {
  const int first_filter = G::place_of(a, blockIdx.x).first_filter;
  const int end = a.layout.keeps_filters ? blockIdx.x + 1 : a.layout.tiles;
  wait_for_weights(a.gemm.conv.has_constant_weights);
  for (int tile = blockIdx.x; tile < end; tile += gridDim.x) {
    for (int slice = 0; slice < a.layout.slices; ++slice) {
      for (int tap = 0; tap < a.gemm.conv.window.taps(); ++tap, ring.advance()) {
        ring.drained[ring.slot].wait(ring.parity ^ 1);
        ring.filled[ring.slot].arrive_expecting(G::kSlotBytes);
        load_box(ring.first + ring.slot * G::kSlotBytes, a.maps.filters, ring.filled[ring.slot],
                 slice * G::kSliceChannels, tap, first_filter);
      }
    }
  }
}

// In an operand's descriptor.
constexpr int kPixelUnits = kSliceBytes / 16;

// The first `steps` of one slice of one tap. A group of products must have no branch in it.
template <class G, int Steps>
__device__ __forceinline__ void start_steps(typename G::Sum (&sums)[G::kProducts][G::kFilters / 2],
                                            int steps, uint64_t pixels, int pitch, uint64_t filters,
                                            bool adds) {
  if constexpr (Steps > 1) {
    if (steps < Steps) return start_steps<G, Steps - 1>(sums, steps, pixels, pitch, filters, adds);
  }
  begin_products();
#pragma unroll
  for (int offset = 0; offset < Steps * kStepBytes / 16; offset += kStepBytes / 16) {
#pragma unroll
    for (int i = 0; i < G::kProducts; ++i) {
      const int product = 8 * (i / G::kAcross * pitch + i % G::kAcross * kPixelUnits);
      start_product(typename G::Element{}, sums[i], pixels + (product + offset), filters + offset,
                    adds || offset > 0);
    }
  }
  commit_products();
}

template <class G, bool HasEdgeBiases>
__device__ void multiply_halos(const HaloArguments& a, Pipeline pipeline, FilterRing ring,
                               int warp) {
  constexpr int kSteps = kSliceBytes / kStepBytes;
  const Window& window = a.gemm.conv.window;
  const int team = warp / 4, slices = a.layout.slices, taps = window.taps();
  const int pitch = a.layout.columns * kPixelUnits;
  const int next_column = window.w.dilation * kPixelUnits;
  const int next_row = window.h.dilation * pitch - (window.w.size - 1) * next_column;
  const bool speaks = threadIdx.x % 32 == 0;
  const uint64_t first_pixels = operand_at(shared_address(pipeline.memory), 16, 16 * pitch);
  const uint64_t first_filters = operand_at(ring.first);
  WarpEpilogue<G, HasEdgeBiases> epilogue(a, pipeline, warp);
  typename G::Sum sums[G::kProducts][G::kFilters / 2] = {};
  int turn_parity = team ^ 1;
  if (team == 1) pipeline.skip(slices), ring.skip(slices * taps);
  wait_for_weights(a.gemm.conv.has_constant_weights);  // The loader waits before it brings pixels.

  for (int tile = blockIdx.x + team * gridDim.x; tile < a.layout.tiles;
       tile += G::kTeams * gridDim.x) {
    epilogue.prepare(G::place_of(a, tile));
    const bool has_start = epilogue.start_sums(sums);
    pipeline.turn[team].wait(turn_parity), turn_parity ^= 1;
    __syncwarp();
    int last_stage = 0, last_slot = 0;
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, pipeline.advance()) {
      const int steps = min(a.layout.steps - slice * kSteps, kSteps);
      uint64_t pixels = first_pixels + pipeline.stage * (a.layout.stage_bytes / 16);
      pipeline.filled[pipeline.stage].wait(pipeline.parity);
#pragma unroll 1
      for (int tap = 0, column = 0; tap < taps; ++tap, ring.advance()) {
        const uint64_t filters = first_filters + ring.slot * (G::kSlotBytes / 16);
        ring.filled[ring.slot].wait(ring.parity);
        start_steps<G, kSteps>(sums, steps, pixels, pitch, filters, slice | tap | has_start);
        wait_for_products<1>();
        if (speaks && ring.flip && (slice | tap)) ring.drained[last_slot].arrive();
        if (speaks && slice > 0 && tap == 0) pipeline.drained[last_stage].arrive();
        last_slot = ring.slot;
        column = column + 1 == window.w.size ? 0 : column + 1;
        pixels += column == 0 ? next_row : next_column;
      }
      last_stage = pipeline.stage;
    }
    if (speaks) pipeline.turn[team ^ 1].arrive();
    pipeline.skip(slices), ring.skip(slices * taps);
    wait_for_products<0>();
    if (speaks) ring.drained[last_slot].arrive(), pipeline.drained[last_stage].arrive();
#pragma unroll
    for (int i = 0; i < G::kProducts * G::kFilters / 2; ++i)
      pin(sums[i / (G::kFilters / 2)][i % (G::kFilters / 2)]);
    epilogue.finish(sums);
  }
  epilogue.leave();
}

template <class G, bool HasEdgeBiases>
__global__ void __launch_bounds__(G::kThreads, 1)
    halo_gemm_kernel(const __grid_constant__ HaloArguments a) {
  extern __shared__ __align__(1024) char swizzled_memory[];
  const Pipeline pipeline(swizzled_memory, a.layout.barriers_at, a.layout.stages);
  const FilterRing ring(pipeline, a.layout);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x == 64)
    prefetch_map(a.maps.x), prefetch_map(a.maps.filters), prefetch_map(a.maps.y);
#pragma unroll 1
  for (int slot = warp; slot < ring.slots; slot += G::kThreads / 32) {
    if (elect_one()) ring.filled[slot].initialize(1), ring.drained[slot].initialize(4);
  }
  pipeline.initialize(warp, /*loaders=*/1, /*team_warps=*/4);

  if (warp < 4) {
    if constexpr (G::kTradesRegisters) shrink_registers<kLoadingRegisters>();
    if (warp == 0 && elect_one()) load_halos<G>(a, pipeline);
    if (warp == 1 && elect_one()) load_filters<G>(a, ring);
    if (warp == 2 && elect_one()) prefetch_constants(a.gemm);
  } else {
    if constexpr (G::kTradesRegisters) grow_registers<kMultiplyingRegisters>();
    multiply_halos<G, HasEdgeBiases>(a, pipeline, ring, warp - 4);
  }
}

template <Arithmetic Kind, ConvPath, int Tile>
void launch_halo_gemm(const Convolution& conv, int, const Queue& queue) {
  using G = HaloGemm<Kind, Tile>;
  const HaloLayout layout(G::kTile, conv, queue.device);
  GemmArguments gemm = gemm_arguments<G>(conv, 0, layout.blocks);
  gemm.sweep = gemm.sweep.over(layout.tiles / layout.filter_tiles);
  with_edge_biases<typename G::Element>(conv, [&](auto has) {
    launch<halo_gemm_kernel<G, decltype(has)::value>>(
        {dim3(layout.blocks), dim3(G::kThreads), layout.bytes}, queue,
        HaloArguments{HaloMaps(G::kTile, conv), layout,
                      PixelIndexer(layout.tiles_down, layout.tiles_across), Overhangs(conv.window),
                      gemm});
  });
}

}  // namespace convpack::cuda
