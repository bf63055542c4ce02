// The weight gradient on warps. The forward kernel's loaders fill the stages, with a row for each
// pixel. The sum now runs over those rows, so both operands are read transposed.
#pragma once

#include "kernels/families/gemm_sm80/loader_choice.cuh"
#include "kernels/families/gradient/arguments.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/tensor_core.cuh"

namespace convpack::cuda {

template <Arithmetic Kind, ConvPath Path, int TileIndex>
struct WarpGradient {
  using Element = ElementOf<Kind>;
  static constexpr Arithmetic kKind = Kind;

  static constexpr WarpGradientTile kTile = kWarpGradientTiles[TileIndex];
  static constexpr int kColumns = kTile.columns, kFilters = kTile.filters, kPixels = kTile.pixels;
  static constexpr int kWarpColumns = kTile.warp_columns, kWarpFilters = kTile.warp_filters;
  static constexpr int kThreads = kTile.threads(), kResidentBlocks = kTile.resident_blocks;
  static constexpr int kStages = pipeline_stages(kTile.stages),
                       kStageBytes = kTile.stage_bytes(sizeof(Element));
  static constexpr int kSliceElements = kSliceBytes / sizeof(Element);
  static constexpr int kColumnSlices = kColumns / kSliceElements;

  using Sums = WarpSums<kWarpFilters, kWarpColumns, SumOf<Element>>;
  using PixelLoader = PixelLoaderFor<Path, Element, kPixels, kThreads>;

  struct Arguments {
    typename PixelLoader::Arguments gemm;
    GradientGrid grid;
  };

  // A stage holds slice after slice: those of the columns, and then those of the filters.
  static __device__ int offset(int pixel, int element) {
    return element / kSliceElements * kPixels * kSliceBytes +
           swizzled(pixel, element % kSliceElements * sizeof(Element));
  }

  static_assert(kTile.stages * kStageBytes <= 99 * 1024, "sm_86 and sm_89 offer no more");
  static_assert(2 * kStageBytes <= kLeastSharedBytes);
};

template <class G>
__device__ void load_gradient_stage(const typename G::Arguments& a, const GradientPlace& place,
                                    char* stage, int first) {
  using T = typename G::Element;
  using Share = CopyShare<T, G::kPixels, G::kThreads, kVectorBytes>;
  const int rows = min(G::kPixels, place.end_pixel - first),
            first_slice = place.column_tile * G::kColumnSlices;
  typename G::PixelLoader pixels(a.gemm, {first, rows, 0, 0, place.first_channel, first_slice});
#pragma unroll
  for (int slice = 0; slice < G::kColumnSlices; ++slice, stage += G::kPixels * kSliceBytes)
    pixels.load(stage, first_slice + slice);
  const Image& y = a.gemm.conv.epilogue.y;
  const T* start = static_cast<const T*>(y.data) + first * y.c + place.first_filter;
#pragma unroll
  for (int slice = 0; slice < G::kFilters / G::kSliceElements;
       ++slice, stage += G::kPixels * kSliceBytes) {
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) {
      Share::copy(stage, i, start + Share::row(i) * y.c + Share::depth(slice),
                  Share::row(i) < rows && Share::depth(slice) < place.filters);
    }
  }
}

// `filter` and `column` are the warp's first elements of a stage.
template <class G>
__device__ void multiply_transposed(typename G::Sums& sums, const char* stage, int filter,
                                    int column) {
  using T = typename G::Element;
  using Sums = typename G::Sums;
  const int lane = threadIdx.x % 32;
  const auto read = [&](int pixel, int element) {
    return *reinterpret_cast<const T*>(stage + G::offset(pixel, element));
  };
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int pixel = lane % 8; pixel < lane % 8 + G::kPixels; pixel += 16) {
      uint32_t a[Sums::kRowTiles][4], b[4];
#pragma unroll
      for (int i = 0; i < Sums::kRowTiles; ++i)
        load_transposed_fragments(
            a[i],
            shared_address(stage) + G::offset(pixel + lane / 16 * 8, filter + 16 * i + (lane & 8)));
#pragma unroll
      for (int j = 0; j < Sums::kColumnTiles; j += 2) {
        load_transposed_fragments(
            b,
            shared_address(stage) + G::offset(pixel + (lane & 8), column + 8 * j + lane / 16 * 8));
        multiply_by_sixteen<T>(sums, j, a, b);
      }
    }
  } else if constexpr (G::kKind == Arithmetic::kTf32) {
    // A lane takes two adjacent pixels, which keeps the lanes in different banks.
#pragma unroll
    for (int step = 0; step < G::kPixels; step += 8) {
      const int pixel = step + lane % 4 * 2;
      uint32_t a[Sums::kRowTiles][4], b[4];
#pragma unroll
      for (int i = 0; i < Sums::kRowTiles; ++i) {
#pragma unroll
        for (int k = 0; k < 4; ++k)
          a[i][k] = __float_as_uint(read(pixel + k / 2, filter + Sums::row(i, k % 2)));
        round_operands<T>(a[i]);
      }
#pragma unroll
      for (int j = 0; j < Sums::kColumnTiles; j += 2) {
#pragma unroll
        for (int k = 0; k < 4; ++k)
          b[k] = __float_as_uint(read(pixel + k % 2, column + 8 * (j + k / 2) + lane / 4));
        multiply_by_sixteen<T>(sums, j, a, b);
      }
    }
  } else {
#pragma unroll 2
    for (int pixel = 0; pixel < G::kPixels; ++pixel) {
#pragma unroll
      for (int i = 0; i < 2 * Sums::kRowTiles; ++i) {
#pragma unroll
        for (int j = 0; j < 2 * Sums::kColumnTiles; ++j) {
          sums.tile[i / 2][j / 2][i % 2 * 2 + j % 2] +=
              read(pixel, filter + Sums::row(i / 2, i % 2)) *
              read(pixel, column + Sums::column(j / 2) + j % 2);
        }
      }
    }
  }
}

template <class G>
__global__ void __launch_bounds__(G::kThreads, G::kResidentBlocks)
    warp_gradient_kernel(const __grid_constant__ typename G::Arguments a) {
  using Sums = typename G::Sums;
  using Sum = SumOf<typename G::Element>;
  extern __shared__ __align__(128) char stages[];
  constexpr int kWarpsAcross = G::kColumns / G::kWarpColumns;
  const int warp_filter = threadIdx.x / 32 / kWarpsAcross * G::kWarpFilters;
  const int warp_column = threadIdx.x / 32 % kWarpsAcross * G::kWarpColumns;
  const GradientPlace place = a.grid.place(a.gemm);
  const int steps = ceil_div(place.end_pixel - place.first_pixel, G::kPixels);
  Sums sums;
  wait_for_previous_kernel();

#pragma unroll 1
  for (int ahead = 0; ahead < steps + G::kStages - 1; ++ahead) {
    wait_for_copies<G::kStages - 2>();
    __syncthreads();
    if (ahead < steps)
      load_gradient_stage<G>(a, place, stages + ahead % G::kStages * G::kStageBytes,
                             place.first_pixel + ahead * G::kPixels);
    commit_copies();
    if (ahead >= G::kStages - 1)
      multiply_transposed<G>(sums, stages + (ahead + 1) % G::kStages * G::kStageBytes,
                             G::kColumns + warp_filter, warp_column);
  }

  Sum* target = partial_sums<Sum>(a.gemm, place);
#pragma unroll
  for (int i = 0; i < 2 * Sums::kRowTiles; ++i) {
#pragma unroll
    for (int j = 0; j < Sums::kColumnTiles; ++j) {
      const int filter = warp_filter + Sums::row(i / 2, i % 2);
      const int column = place.column_tile * G::kColumns + warp_column + Sums::column(j);
      const Sum* two = sums.tile[i / 2][j] + i % 2 * 2;
      if (filter < place.filters && column < a.gemm.depth)
        Run<Sum, 2>{{two[0], two[1]}}.store(target + filter * a.gemm.depth + column);
    }
  }
}

template <Arithmetic Kind, ConvPath Path, int Tile>
void launch_warp_gradient(const Convolution& conv, int splits, const Queue& queue) {
  using G = WarpGradient<Kind, Path, Tile>;
  const GradientGrid grid(conv, ceil_div(conv.depth(), G::kColumns), G::kFilters, G::kPixels,
                          splits);
  const typename G::Arguments arguments{
      typename G::PixelLoader::Arguments(gemm_arguments<G>(conv, 0, 1)), grid};
  const int bytes = queue.device.pipeline_stages(G::kTile.stages) * G::kStageBytes;
  launch<warp_gradient_kernel<G>>({grid.blocks, dim3(G::kThreads), bytes}, queue, arguments);
}

}  // namespace convpack::cuda
