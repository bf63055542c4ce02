// Large depthwise filters on tensor cores. For one channel, one row of the filter is a banded
// matrix that takes the input's columns to the output's, so the result is a sum of matrix products,
// one for each row. A warp takes one channel of a tile.
#include "kernels/families/depthwise/banded.h"

#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/tensor_core.cuh"

namespace convpack::cuda {
namespace {

constexpr int kChannels = BandedLayout::kChannels, kTileSize = BandedLayout::kTileSize;
constexpr int kThreads = 32 * kChannels;
using Sums = WarpSums<kTileSize, kTileSize>;
using Channels = Run<uint16_t, kChannels>;

struct BandedArguments {
  Convolution conv;
  BandedLayout layout;
  PixelIndexer tile_indexer;
  Divisor channel_groups;
};

template <int Steps>
__device__ void load_planes(const BandedArguments& a, uint16_t* planes, Pixel origin, int channel,
                            int rows) {
  constexpr int kPitch = BandedLayout::plane_pitch(Steps);
  const Image& x = a.conv.x;
#pragma unroll 4
  for (int i = threadIdx.x; i < rows * kPitch / 2; i += kThreads) {
    const auto read = [&](int next) {
      const Pixel source{origin.n, origin.h + 2 * i / kPitch, origin.w + 2 * i % kPitch + next};
      return Channels::load_or_zero(x.at<const uint16_t>(source, channel),
                                    x.contains(source.h, source.w));
    };
    const Channels left = read(0), right = read(1);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      reinterpret_cast<uint32_t*>(planes + c * a.layout.plane_size)[i] =
          left.element[c] | uint32_t{right.element[c]} << 16;
    }
  }
}

// Each row has eight zeros before it, and zeros after it.
template <int Steps>
__device__ void load_filters(const BandedArguments& a, uint16_t* filters, int channel) {
  constexpr int kPitch = BandedLayout::filter_pitch(Steps);
  const int columns = a.conv.window.w.size;
#pragma unroll 4
  for (int i = threadIdx.x; i < a.layout.filter_size; i += kThreads) {
    const int column = i % kPitch - 8, tap = i / kPitch * columns + column;
    const auto* source = static_cast<const uint16_t*>(a.conv.weights) + tap * a.conv.x.c + channel;
    const Channels weights = Channels::load_or_zero(source, in_range(column, columns));
#pragma unroll
    for (int c = 0; c < kChannels; ++c) filters[c * a.layout.filter_size + i] = weights.element[c];
  }
}

// `rows` and `columns` say how much of the tile lies inside the output.
template <class T, int Steps>
__device__ void add_filter_row(Sums& sums, const uint16_t* plane, const uint16_t* filter, int rows,
                               int columns) {
  constexpr int kPitch = BandedLayout::plane_pitch(Steps), kBlocks = kPitch / 8;
  const int lane = threadIdx.x % 32;
  uint32_t band[2 * Steps];
#pragma unroll
  for (int k = 0; k < 2 * Steps; ++k) {
    const uint16_t* pair = filter + 8 + 8 * k + lane % 4 * 2 - lane / 4;
    band[k] = pair[0] | uint32_t{pair[1]} << 16;
  }
#pragma unroll
  for (int i = 0; i < Sums::kRowTiles; ++i) {
    if (16 * i >= rows) continue;
    // Blocks of 16 rows by 8 columns, which neighbouring products share. They load two at a time.
    uint32_t blocks[kBlocks / 2 + 1][4];
#pragma unroll
    for (int k = 0; k < kBlocks; k += 2) {
      const int block = min(k + lane / 16, kBlocks - 1);
      load_fragments(blocks[k / 2],
                     shared_address(plane + (16 * i + lane % 16) * kPitch + 8 * block));
    }
#pragma unroll
    for (int j = 0; j < Sums::kColumnTiles; ++j) {
      if (j == 2 && columns <= 16) break;
#pragma unroll
      for (int k = 0; k < 2 * Steps; k += 2) {
        const uint32_t *left = &blocks[(j + k) / 2][(j + k) % 2 * 2],
                       *right = &blocks[(j + k + 1) / 2][(j + k + 1) % 2 * 2];
        multiply_add<T>(sums.tile[i][j], {left[0], left[1], right[0], right[1]}, band[k],
                        band[k + 1]);
      }
    }
  }
}

template <class T>
__device__ void finish_tile(const BandedArguments& a, const Sums& sums, float* staged, Pixel corner,
                            int channel) {
  constexpr int kPitch = BandedLayout::kSumsPitch, kPlane = kTileSize * kPitch;
  constexpr int kRows = kTileSize / kChannels;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 2 * Sums::kRowTiles; ++i) {
#pragma unroll
    for (int j = 0; j < Sums::kColumnTiles; ++j) {
      const float* pair = &sums.tile[i / 2][j][i % 2 * 2];
      float* target = staged + warp * kPlane + Sums::row(i / 2, i % 2) * kPitch + Sums::column(j);
      *reinterpret_cast<float2*>(target) = {pair[0], pair[1]};
    }
  }
  __syncthreads();
  float values[kRows * kChannels];
  Pixel pixels[kRows];
  bool exists[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int row = warp + i * kChannels;
    pixels[i] = {corner.n, corner.h + row, corner.w + lane};
    exists[i] = a.conv.epilogue.y.contains(pixels[i].h, pixels[i].w);
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      values[i * kChannels + c] = staged[c * kPlane + row * kPitch + lane];
  }
  a.conv.epilogue.finish<T>(values, pixels, exists, channel, VectorAccess<kChannels>{});
}

template <class T, int Steps>
__global__ void __launch_bounds__(kThreads, 2)
    banded_depthwise_kernel(const __grid_constant__ BandedArguments a) {
  extern __shared__ __align__(16) char shared[];
  auto* planes = reinterpret_cast<uint16_t*>(shared);
  uint16_t* filters = planes + kChannels * a.layout.plane_size;
  const Image& y = a.conv.epilogue.y;
  const auto [tile, group] = a.channel_groups.divide(blockIdx.x);
  const Pixel index = a.tile_indexer(tile);
  const Pixel corner{index.n, index.h * kTileSize, index.w * kTileSize};
  const int rows = y.h - corner.h <= 16 ? 16 : kTileSize, filter_rows = a.conv.window.h.size;
  wait_for_previous_kernel();
  load_planes<Steps>(a, planes, a.conv.window.origin(corner), group * kChannels,
                     rows + filter_rows - 1);
  load_filters<Steps>(a, filters, group * kChannels);
  __syncthreads();

  const int warp = threadIdx.x / 32;
  Sums sums;
  for (int r = 0; r < filter_rows; ++r) {
    add_filter_row<T, Steps>(
        sums, planes + warp * a.layout.plane_size + r * BandedLayout::plane_pitch(Steps),
        filters + warp * a.layout.filter_size + r * BandedLayout::filter_pitch(Steps), rows,
        y.w - corner.w);
  }
  __syncthreads();
  finish_tile<T>(a, sums, reinterpret_cast<float*>(shared), corner, group * kChannels);
}

}  // namespace

void launch_banded_depthwise(const Convolution& conv, const Queue& queue) {
  const Image& y = conv.epilogue.y;
  const int down = ceil_div(y.h, kTileSize), across = ceil_div(y.w, kTileSize);
  const BandedArguments a{conv, BandedLayout(conv.window), PixelIndexer(down, across),
                          Divisor(y.c / kChannels)};
  const LaunchShape shape{dim3(y.n * down * across * (y.c / kChannels)), dim3(kThreads),
                          a.layout.bytes};
  with_half_type(conv.type, [&](auto element) {
    using T = decltype(element);
    if (a.layout.steps == 1) return launch<banded_depthwise_kernel<T, 1>>(shape, queue, a);
    if (a.layout.steps == 2) return launch<banded_depthwise_kernel<T, 2>>(shape, queue, a);
    launch<banded_depthwise_kernel<T, 3>>(shape, queue, a);
  });
}

}  // namespace convpack::cuda
