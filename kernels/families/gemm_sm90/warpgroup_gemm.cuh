// The implicit GEMM on Hopper. A block stays on its multiprocessor and works through many tiles.
// Its first warpgroup only loads, and runs ahead into the next tile. The others multiply with
// wgmma; where they form two teams, one's epilogue overlaps the other's products.
#pragma once

#include "generated/registry.h"
#include "generated/wgmma.cuh"
#include "kernels/families/gemm_sm90/producer.cuh"
#include "kernels/families/gemm_sm90/short_products.cuh"
#include "kernels/families/gemm_sm90/warp_epilogue.cuh"
#include "kernels/families/support/launch.cuh"

namespace convpack::cuda {

template <Arithmetic Kind, ConvPath Path, int TileIndex>
struct WarpgroupGemm {
  using Element = ElementOf<Kind>;
  using Sum = FinishedSum<Element>;
  using Place = BlockPlace;
  static constexpr int kSliceChannels = kSliceBytes / sizeof(Element);
  static constexpr bool kShifts = Path == ConvPath::kTmaShift,
                        kAdjusts = Path == ConvPath::kTmaAdjusted;
  static constexpr bool kPassesRegisters = kAdjusts || kIsShort<Element>;  // Of the pixels.

  static constexpr WarpgroupTile kTile = kWarpgroupTiles[TileIndex];
  static constexpr int kPixels = kTile.pixels, kFilters = kTile.filters;
  static constexpr int kWarpgroups = kTile.warpgroups, kTeams = kTile.teams;
  static constexpr int kThreads = kTile.threads(), kResidentBlocks = kTile.resident_blocks;
  static constexpr int kStageBytes = kTile.stage_bytes();
  static constexpr int kProducts =
      kTile.rows() / kWarpgroups / 64;  // Of 64 pixels, in a warpgroup.

  static constexpr bool kTradesRegisters = kProducts * kFilters / 2 >= 128 || kIsShort<Element>;

  using ShiftedPixels = ShiftLoader<Element, kPixels, 128>;
  using Arguments = WarpgroupArguments<
      std::conditional_t<kShifts, typename ShiftedPixels::Arguments, GemmArguments>>;

  static_assert(Kind != Arithmetic::kFp32 && kTile.rows() % (64 * kWarpgroups) == 0);
  static_assert(kPixels % kPatchRows == 0 && kPixels + kFilters >= kTile.rows());
  static_assert(kTeams <= 2 && kTile.stages <= Pipeline::kMaxStages);
  static_assert(4 * kWarpgroups * kTeams <= Pipeline::kMaxWarps);
  static_assert(!kTradesRegisters || (kThreads == 384 && kResidentBlocks == 1));
};

// `pixels` and `filters` are those of one stage.
template <class G>
__device__ __forceinline__ void start_slice(typename G::Sum (&sums)[G::kProducts][G::kFilters / 2],
                                            uint64_t pixels, uint64_t filters, bool adds) {
  begin_products();
#pragma unroll
  for (int offset = 0; offset < kSliceBytes / 16; offset += kStepBytes / 16) {
#pragma unroll
    for (int i = 0; i < G::kProducts; ++i) {
      start_product(typename G::Element{}, sums[i], pixels + (offset + i * 64 * kSliceBytes / 16),
                    filters + offset, adds || offset > 0);
    }
  }
  commit_products();
}

template <class G, bool HasEdgeBiases>
__device__ void multiply_tiles(const typename G::Arguments& a, Pipeline pipeline, int warp) {
  const int team = warp / 4 / G::kWarpgroups,
            first_product = warp / 4 % G::kWarpgroups * G::kProducts;
  const int first_slice = blockIdx.y * a.layout.slices_per_split;
  const int slices = min(a.layout.slices_per_split, a.layout.slices - first_slice);
  const bool speaks = threadIdx.x % 32 == 0;
  const uint64_t pixels =
      operand_at(shared_address(pipeline.memory) + first_product * 64 * kSliceBytes);
  const uint64_t filters = operand_at(shared_address(pipeline.memory) + G::kPixels * kSliceBytes);
  WarpEpilogue<G, HasEdgeBiases> epilogue(a, pipeline, warp);
  std::conditional_t<kIsShort<typename G::Element>, ShortProducts<G>, PixelAdjuster<G>> adjuster(
      a, pipeline, 64 * first_product + warp % 4 * kPatchRows);
  typename G::Sum sums[G::kProducts][G::kFilters / 2] = {};
  int turn_parity = team ^ 1;
  if (team == 1) pipeline.skip(slices);
  wait_for_weights(a.gemm.conv.has_constant_weights);  // The loaders wait before they bring pixels.

  for (int tile = blockIdx.x + team * gridDim.x; tile < a.layout.tiles;
       tile += G::kTeams * gridDim.x) {
    const BlockPlace place = tile_place<G>(a.gemm, tile);
    epilogue.prepare(place);
    if constexpr (G::kPassesRegisters) adjuster.prepare(place);
    const bool has_start = epilogue.start_sums(sums);
    // A parity cannot tell a stage's next phase from a later one, so the teams keep their order.
    if constexpr (G::kTeams == 2) pipeline.turn[team].wait(turn_parity), turn_parity ^= 1;
    __syncwarp();
    int previous = 0;
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, pipeline.advance()) {
      pipeline.filled[pipeline.stage].wait(pipeline.parity);
      if constexpr (G::kShifts) {
        if (a.shift_loads.unfenced >> (first_slice + slice) & 1) fence_for_engines();
      }
      const int offset = pipeline.stage * (G::kStageBytes / 16);
      if constexpr (G::kPassesRegisters) {
        adjuster.template start_half<0>(sums, pipeline.stage, slice, filters + offset);
      } else {
        start_slice<G>(sums, pixels + offset, filters + offset, slice > 0 || has_start);
      }
      wait_for_products<1>();
      if (speaks && slice > 0) pipeline.drained[previous].arrive();
      previous = pipeline.stage;
      if constexpr (G::kPassesRegisters) {
        adjuster.template start_half<1>(sums, pipeline.stage, slice, filters + offset);
        wait_for_products<1>();
      }
    }
    if constexpr (G::kTeams == 2) {
      if (speaks) pipeline.turn[team ^ 1].arrive();
      pipeline.skip(slices);
    }
    wait_for_products<0>();
    if (speaks) pipeline.drained[previous].arrive();
    if constexpr (!kIsShort<typename G::Element>) {
#pragma unroll
      for (int i = 0; i < G::kProducts * G::kFilters / 2; ++i)
        pin(sums[i / (G::kFilters / 2)][i % (G::kFilters / 2)]);
    }
    if constexpr (G::kPassesRegisters) adjuster.finish(sums);
    epilogue.finish(sums);
  }
  epilogue.leave();
}

template <class G, bool HasEdgeBiases>
__global__ void __launch_bounds__(G::kThreads, G::kResidentBlocks)
    warpgroup_gemm_kernel(const __grid_constant__ typename G::Arguments a) {
  extern __shared__ __align__(1024) char swizzled_memory[];
  const Pipeline pipeline(swizzled_memory, a.layout.barriers_at, a.layout.stages);
  // The shuffle tells the compiler that a warp agrees on this.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x == 32) {
    if (!G::kShifts || ~a.shift_loads.by_threads) prefetch_map(a.maps.pixels.map);
    prefetch_map(a.maps.filters);
    prefetch_map(a.maps.y);
    if (G::kAdjusts && !a.adjustment.standardizes) prefetch_map(a.maps.side);
  }
  const bool threads_load = G::kShifts && a.shift_loads.by_threads != 0;
  pipeline.initialize(warp, threads_load ? 1 + 128 : 1, 4 * G::kWarpgroups);
  if (gridDim.y > 1) synchronize_cluster();

  if (warp < 4) {
    if constexpr (G::kTradesRegisters) shrink_registers<kLoadingRegisters>();
    if (warp == 3 && elect_one()) prefetch_constants(a.gemm);
    if (!threads_load) {
      if (elect_one()) load_by_tensor_maps<G>(a, pipeline, warp);
    } else if constexpr (G::kShifts) {
      a.layout.loaders_fence ? load_shifted<G, true>(a, pipeline, warp)
                             : load_shifted<G, false>(a, pipeline, warp);
    }
  } else {
    if constexpr (G::kTradesRegisters) grow_registers<kMultiplyingRegisters>();
    multiply_tiles<G, HasEdgeBiases>(a, pipeline, warp - 4);
  }
}

template <Arithmetic Kind, ConvPath Path, int Tile>
void launch_warpgroup_gemm(Convolution conv, int splits, const Queue& queue) {
  using G = WarpgroupGemm<Kind, Path, Tile>;
  if constexpr (kIsShort<typename G::Element>) {
    conv.weights = conv.epilogue.bytes.split_weights;
    conv.filter_stride =
        conv.taps() * round_up(conv.group_channels(), Requantization::kSplitChannels);
  }
  using Common = decltype(G::Arguments::gemm);
  const WarpgroupLayout layout(G::kTile, splits, conv, queue.device);
  const Common gemm(gemm_arguments<G>(conv, layout.slices_per_split, layout.blocks * splits));
  ShiftLoads shift_loads{};
  if constexpr (G::kShifts) shift_loads = ShiftLoads::of(conv, gemm.shift, layout);
  const typename G::Arguments arguments{
      TensorMaps(G::kTile, conv),
      layout,
      Divisor(layout.slices_per_tap),
      conv.has<Join>() ? conv.part<Join>()->inputs[0].c / G::kSliceChannels : layout.slices,
      conv.has<Join>() ? conv.part<Join>()->last_window : Window{},
      shift_loads,
      Adjustment::of(conv),
      Overhangs(conv.window),
      gemm};
  with_edge_biases<typename G::Element>(conv, [&](auto has) {
    launch<warpgroup_gemm_kernel<G, decltype(has)::value>>(
        {dim3(layout.blocks, splits), dim3(G::kThreads), layout.bytes, splits}, queue, arguments);
  });
}

}  // namespace convpack::cuda
