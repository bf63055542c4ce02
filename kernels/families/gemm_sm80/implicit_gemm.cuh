// Convolution as a matrix product: [pixels, depth] times [filters, depth] transposed, for each
// group. The first matrix is never stored; a loader reads it from the image.
#pragma once

#include "generated/registry.h"
#include "kernels/families/gemm_sm80/loader_choice.cuh"
#include "kernels/families/gemm_sm80/multiply.cuh"
#include "kernels/families/gemm_sm80/short_sums.cuh"
#include "kernels/families/gemm_sm80/split_depth.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/staged_tile.cuh"
#include "kernels/problem/plain_epilogue.h"

namespace convpack::cuda {

template <Arithmetic Kind, ConvPath Path, int TileIndex>
struct Gemm {
  using Element = ElementOf<Kind>;
  static constexpr bool kUsesTensorCores = Kind != Arithmetic::kFp32 && Kind != Arithmetic::kFp64;
  static constexpr bool kSplitsShorts = Path == ConvPath::kShorts;
  static constexpr bool kFinishesPlainly =
      (sizeof(SumOf<Element>) == 8 && !kSplitsShorts) || Path == ConvPath::kUnpack;
  static constexpr bool kAdjustsPixels = Path == ConvPath::kJoin || Path == ConvPath::kGated;

  static constexpr WarpTile kTile = kWarpTiles[TileIndex];
  static constexpr int kPixels = kTile.pixels, kFilters = kTile.filters;
  static constexpr int kWarpPixels = kTile.warp_pixels, kWarpFilters = kTile.warp_filters;
  static constexpr int kThreads = kTile.threads(),
                       kResidentBlocks = kTile.resident_blocks - kSplitsShorts;
  static constexpr int kStages = pipeline_stages(kTile.stages), kStageBytes = kTile.stage_bytes();

  using Sums = std::conditional_t<kSplitsShorts, ShortSums<Element, kWarpPixels, kWarpFilters>,
                                  WarpSums<kWarpPixels, kWarpFilters, SumOf<Element>>>;
  using Staged = StagedTile<kPixels, kFilters, kThreads, FinishedSum<Element>>;
  using FilterLoader = FilterLoaderFor<Path, Element, kFilters, kThreads>;
  using PixelLoader = PixelLoaderFor<Path, Element, kPixels, kThreads>;
  using Arguments = typename PixelLoader::Arguments;

  static_assert(kPixels % kMaxSplits == 0);
};

// Fetches from DRAM during the main loop what the epilogue will read.
template <class G>
__device__ void prefetch_residual(const GemmArguments& a, const BlockPlace& place) {
  using T = typename G::Element;
  const Epilogue& epilogue = a.conv.epilogue;
  if (epilogue.residual_place == Residual::kNone || !a.vector_output) return;
  if (threadIdx.x >= place.pixels) return;
  const T* row =
      epilogue.residual.at<const T>(a.indexer(place.first_pixel + threadIdx.x), place.first_filter);
  for (int filter = 0; filter < place.filters; filter += 64 / sizeof(T))
    prefetch_to_l2(row + filter);
}

template <class G, class Sums>
__device__ __forceinline__ void finish_through_tile(const GemmArguments& a, const BlockPlace& place,
                                                    const Sums& sums, int warp_pixel,
                                                    int warp_filter, char* stages) {
  using T = typename G::Element;
  const typename G::Staged tile(stages);
  tile.put(sums, warp_pixel, warp_filter);
  const bool split = gridDim.y > 1;
  const int rows = G::kPixels >> (__ffs(gridDim.y) - 1), first_row = blockIdx.y * rows;
  if (split) gather_cluster_sums<G::kFilters, G::kThreads>(tile, first_row, rows);
  __syncthreads();
  tile.template finish<T>(
      a.conv.epilogue, a.vector_output,
      {first_row, min(first_row + rows, place.pixels), place.filters, place.first_filter},
      [&](int row) { return a.indexer(place.first_pixel + row); });
  if (split) leave_cluster();
}

// A call, so that its code is there once.
template <class Sum>
__device__ __noinline__ void finish_two(const GemmArguments& a, Sum first, Sum second, int pixel,
                                        int filter, int count) {
  finish_plainly(a.conv.epilogue, a.conv.type, {first, second}, a.indexer(pixel), filter, count);
}

template <class Sums>
__device__ __forceinline__ void finish_from_registers(const GemmArguments& a,
                                                      const BlockPlace& place, const Sums& sums,
                                                      int warp_pixel, int warp_filter) {
#pragma unroll
  for (int i = 0; i < 2 * Sums::kRowTiles; ++i) {
#pragma unroll
    for (int j = 0; j < Sums::kColumnTiles; ++j) {
      const int row = warp_pixel + Sums::row(i / 2, i % 2), column = warp_filter + Sums::column(j);
      const auto* two = sums.tile[i / 2][j] + i % 2 * 2;
      if (row >= place.pixels || column >= place.filters) continue;
      finish_two(a, two[0], two[1], place.first_pixel + row, place.first_filter + column,
                 min(2, place.filters - column));
    }
  }
}

template <class G>
__global__ void __launch_bounds__(G::kThreads, G::kResidentBlocks)
    implicit_gemm_kernel(const __grid_constant__ typename G::Arguments a) {
  using T = typename G::Element;
  constexpr int kSliceDepth = kSliceBytes / sizeof(T), kStepDepth = kStepBytes / sizeof(T);
  extern __shared__ __align__(128) char stages[];

  const BlockPlace place = tile_place<G>(a, blockIdx.x);
  typename G::PixelLoader pixels(a, place);
  const typename G::FilterLoader filters(a, place);
  const int first_slice = place.first_slice;
  const int end_slice = min(first_slice + a.slices_per_split, ceil_div(a.depth, kSliceDepth));
  if (threadIdx.x == 0) prefetch_constants(a);

  const auto load_filters = [&](int stage, int slice) {
    filters.load(stages + stage * G::kStageBytes + G::kPixels * kSliceBytes, slice);
  };
  const auto load = [&](int stage, int slice, bool with_filters = true) {
    if (slice < end_slice) {
      pixels.load(stages + stage * G::kStageBytes, slice);
      if (with_filters) load_filters(stage, slice);
    }
    commit_copies();
  };
  wait_for_weights(a.conv.has_constant_weights);
#pragma unroll 1
  for (int stage = 0; stage < min(G::kStages - 1, end_slice - first_slice); ++stage)
    load_filters(stage, first_slice + stage);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < G::kStages - 1; ++stage) load(stage, first_slice + stage, false);
  if constexpr (G::kAdjustsPixels) pixels.fetch_factors(first_slice);
  prefetch_residual<G>(a, place);

  constexpr int kWarpsAcross = G::kFilters / G::kWarpFilters;
  const int warp_pixel = threadIdx.x / 32 / kWarpsAcross * G::kWarpPixels;
  const int warp_filter = threadIdx.x / 32 % kWarpsAcross * G::kWarpFilters;
  typename G::Sums sums;
  int stage = 0, free_stage = G::kStages - 1;
  const auto multiply = [&](int step) {
    const char* pixel_rows = stages + stage * G::kStageBytes + warp_pixel * kSliceBytes;
    const char* filter_rows =
        stages + stage * G::kStageBytes + (G::kPixels + warp_filter) * kSliceBytes;
    if constexpr (G::kSplitsShorts) {
      sums.add_step(pixel_rows, filter_rows, step);
    } else if constexpr (G::kUsesTensorCores) {
      multiply_on_tensor_cores<T>(sums, pixel_rows, filter_rows, step);
    } else {
      multiply_plainly<T>(sums, pixel_rows, filter_rows, step);
    }
  };

  const int end_of_full_slices = min(end_slice, a.depth / kSliceDepth);
  int slice = first_slice;
#pragma unroll 1
  for (; slice < end_of_full_slices; ++slice) {
    wait_for_copies<G::kStages - 2>();
    if constexpr (G::kAdjustsPixels) {
      pixels.adjust(stages + stage * G::kStageBytes);
      pixels.fetch_factors(slice + 1);
    }
    __syncthreads();
    // The first step keeps the tensor cores busy while the next loads are issued.
    multiply(0);
    load(free_stage, slice + G::kStages - 1);
#pragma unroll
    for (int step = 1; step < kSliceBytes / kStepBytes; ++step) multiply(step);
    free_stage = stage;
    stage = stage + 1 == G::kStages ? 0 : stage + 1;
  }
  wait_for_copies<0>();
  if constexpr (G::kAdjustsPixels) {
    if (slice < end_slice) pixels.adjust(stages + stage * G::kStageBytes);
  }
  __syncthreads();
  if (slice < end_slice) {
#pragma unroll 1
    for (int step = 0; slice * kSliceDepth + step * kStepDepth < a.depth; ++step) multiply(step);
    __syncthreads();
  }

  if constexpr (G::kFinishesPlainly) {
    finish_from_registers(a, place, sums, warp_pixel, warp_filter);
  } else if constexpr (G::kSplitsShorts) {
    finish_through_tile<G>(a, place, sums.biased(a.conv.epilogue, place.first_filter + warp_filter),
                           warp_pixel, warp_filter, stages);
  } else {
    finish_through_tile<G>(a, place, sums, warp_pixel, warp_filter, stages);
  }
}

template <Arithmetic Kind, ConvPath Path, int Tile>
void launch_warp_gemm(const Convolution& conv, int splits, const Queue& queue) {
  using G = Gemm<Kind, Path, Tile>;
  const int tiles = ceil_div(conv.group_filters(), G::kFilters) * conv.groups *
                    ceil_div(conv.epilogue.y.pixels(), G::kPixels);
  const int slices = ceil_div(depth_slices(conv), splits);
  launch<implicit_gemm_kernel<G>>(
      {dim3(tiles, splits), dim3(G::kThreads), G::kTile.shared_bytes(slices, queue.device), splits},
      queue, typename G::Arguments(gemm_arguments<G>(conv, slices, tiles * splits)));
}

}  // namespace convpack::cuda
