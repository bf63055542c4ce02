#include "kernels/families/kernels.h"
#include "kernels/families/support/for_each_output.cuh"
#include "kernels/families/support/staged_tile.cuh"

namespace convpack::cuda {
namespace {

constexpr int kPixels = 64, kChannels = 64, kThreads = 256;
using Tile = StagedTile<kPixels, kChannels, kThreads>;

struct TiledNorm {
  Normalization norm;
  PixelIndexer indexer;
  Divisor channel_tiles;
  bool vector_output;
};

// Goes through a tile, so that reads and writes are both coalesced whatever their layouts.
template <class T>
__global__ void __launch_bounds__(kThreads) tiled_norm_kernel(const __grid_constant__ TiledNorm a) {
  __shared__ __align__(16) char shared[Tile::kBytes];
  const Tile tile(shared);
  const Image& x = a.norm.x;
  const auto [pixel_tile, channel_tile] = a.channel_tiles.divide(blockIdx.x);
  const int first_pixel = pixel_tile * kPixels, first_channel = channel_tile * kChannels;
  const int rows = min(kPixels, x.pixels() - first_pixel);
  const int columns = min(kChannels, x.c - first_channel);
  wait_for_previous_kernel();

  constexpr int kWidth = 4, kLanes = kChannels / kWidth;
#pragma unroll
  for (int pass = 0; pass < kPixels * kLanes / kThreads; ++pass) {
    const int item = pass * kThreads + threadIdx.x;
    const int row = x.stride_c == 1 ? item / kLanes : item % kPixels;
    const int column = (x.stride_c == 1 ? item % kLanes : item / kPixels) * kWidth;
    // Beyond the edges, a thread repeats a valid read: without branches, the loads overlap.
    const int source_column = min(column, columns - 1);
    const Pixel pixel = a.indexer(first_pixel + min(row, rows - 1));
    const auto run = StridedAccess<kWidth>{columns - source_column}.load(
        x.at<const T>(pixel, first_channel + source_column), x.stride_c);
    *reinterpret_cast<float4*>(tile.position(row, column)) = {run[0], run[1], run[2], run[3]};
  }
  __syncthreads();
  tile.finish<T>(a.norm.epilogue, a.vector_output, {0, rows, columns, first_channel},
                 [&](int row) { return a.indexer(first_pixel + row); });
}

}  // namespace

void run(const Normalization& norm, const Queue& queue) {
  with_float_type(norm.type, [&](auto element) {
    using T = decltype(element);
    const Image& y = norm.epilogue.y;
    const bool vector_output = norm.epilogue.allows_vectors(norm.type);
    if (vector_output && norm.x.has_runs_of(kVectorBytes, norm.type)) {
      return for_each_output(y, kVectorWidth<T>, NormalizedOutput<T, kVectorWidth<T>>{norm}, queue);
    }
    if (y.c < kChannels / 4) return for_each_output(y, 1, NormalizedOutput<T, 1>{norm}, queue);
    const int channel_tiles = ceil_div(y.c, kChannels);
    launch<tiled_norm_kernel<T>>(
        {dim3(ceil_div(y.pixels(), kPixels) * channel_tiles), dim3(kThreads)}, queue,
        TiledNorm{norm, PixelIndexer(y.h, y.w), Divisor(channel_tiles), vector_output});
  });
}

}  // namespace convpack::cuda
