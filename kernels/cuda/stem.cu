// A network's first convolution. Its few channels leave nothing to load 16 bytes at a time, so a
// block copies a patch of the image to shared memory once, and builds the tensor cores' operands
// straight from that. The weights stay in shared memory while the block works through its tiles.
#include "kernels/cuda/stem.h"

#include <algorithm>

#include "kernels/cuda/support/launch.cuh"
#include "kernels/cuda/support/staged_tile.cuh"
#include "kernels/cuda/support/tensor_core.cuh"

namespace convpack::cuda {
namespace {

constexpr int kTileHeight = StemStorage::kTileHeight, kTileWidth = StemStorage::kTileWidth;
constexpr int kThreads = 128, kMaxResidentBlocks = 5;
constexpr int kRowsPerWarp = kTileHeight / (kThreads / 32);

template <int Filters>
using Staged = StagedTile<kTileHeight * kTileWidth, Filters, kThreads>;

struct StemArguments {
  Convolution conv;
  StemStorage storage;
  PixelIndexer tile_indexer;
  PixelIndexer patch_indexer;  // Its images are the channels.
  Divisor channels, window_columns;
  int tiles, depth, padded_depth;
  bool vector_output;
};

__device__ void list_patch_offsets(const StemArguments& a, int* offsets, int count) {
  for (int depth = threadIdx.x; depth < count; depth += kThreads) {
    // The padding of the depth meets zero weights, so any element of the window will do.
    const auto [tap, channel] = a.channels.divide(depth < a.depth ? depth : 0);
    const auto [row, column] = a.window_columns.divide(tap);
    const Pixel step = a.conv.window.tap({}, row, column);
    offsets[depth] = (channel * a.storage.patch_height + step.h) * a.storage.patch_width + step.w;
  }
}

template <class T>
__device__ void load_filters(const StemArguments& a, char* target, int first, int count) {
  constexpr int kLanes = 4;
  for (int row = threadIdx.x / kLanes; row < a.storage.filters; row += kThreads / kLanes) {
    const T* source = static_cast<const T*>(a.conv.weights) +
                      (first + min(row, count - 1)) * a.conv.filter_stride;
    for (int chunk = threadIdx.x % kLanes; chunk < 2 * a.storage.steps; chunk += kLanes) {
      const int depth = chunk * kVectorWidth<T>;
      copy_global_to_shared<kVectorBytes, /*ViaL1=*/true>(
          shared_address(target) + row * a.storage.filter_pitch + chunk * kVectorBytes,
          source + depth, depth < a.padded_depth);
    }
  }
  commit_copies();
}

template <class T>
__device__ void load_patch(const StemArguments& a, T* patch, Pixel origin) {
  constexpr int kInFlight = 7;
  const Image& x = a.conv.x;
  const int count = x.c * a.storage.patch_height * a.storage.patch_width;
  for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
    T values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Pixel place = a.patch_indexer(first + i * kThreads);
      const Pixel source{origin.n, origin.h + place.h, origin.w + place.w};
      const bool inside = place.n < x.c && x.contains(source.h, source.w);
      values[i] = inside ? *x.at<const T>(source, place.n) : T{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < count) patch[first + i * kThreads] = values[i];
    }
  }
}

// The four bytes of depth that one register of a fragment holds.
template <class T>
__device__ uint32_t gather_word(const T* window, const int* offsets) {
  if constexpr (sizeof(T) == 4) {
    return __float_as_uint(window[offsets[0]]);
  } else {
    const auto* bits = reinterpret_cast<const uint16_t*>(window);
    const int2 pair = *reinterpret_cast<const int2*>(offsets);
    return bits[pair.x] | uint32_t{bits[pair.y]} << 16;
  }
}

template <class T, int Filters>
__global__ void __launch_bounds__(kThreads, Filters == 32 ? kMaxResidentBlocks : 3)
    stem_kernel(const __grid_constant__ StemArguments a) {
  using Sums = WarpSums<kRowsPerWarp * kTileWidth, Filters>;
  constexpr int kStepDepth = kStepBytes / sizeof(T), kWordDepth = 4 / sizeof(T);
  extern __shared__ __align__(16) char shared[];
  const Staged<Filters> staged(shared);
  char* filters = shared + a.storage.filters_at;
  int* offsets = reinterpret_cast<int*>(shared + a.storage.offsets_at);
  T* patch = reinterpret_cast<T*>(shared + a.storage.patch_at);

  const Window& window = a.conv.window;
  const Image& y = a.conv.epilogue.y;
  const int first_filter = blockIdx.y * Filters, filter_count = min(Filters, y.c - first_filter);
  const int first_row = threadIdx.x / 32 * kRowsPerWarp;
  list_patch_offsets(a, offsets, a.storage.steps * kStepDepth);
  wait_for_previous_kernel();
  load_filters<T>(a, filters, first_filter, filter_count);

  for (int tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    const Pixel index = a.tile_indexer(tile);
    const Pixel corner{index.n, index.h * kTileHeight, index.w * kTileWidth};
    load_patch(a, patch, window.origin(corner));
    wait_for_copies<0>();
    __syncthreads();

    Sums sums;
    for (int step = 0; step < a.storage.steps; ++step) {
      uint32_t pixels[kRowsPerWarp][4];
#pragma unroll
      for (int i = 0; i < kRowsPerWarp; ++i) {
#pragma unroll
        for (int part = 0; part < 4; ++part) {
          const int origin = (first_row + i) * window.h.stride * a.storage.patch_width +
                             Sums::row(0, part % 2) * window.w.stride;
          const int depth = step * kStepDepth + (part / 2 * 4 + threadIdx.x % 4) * kWordDepth;
          pixels[i][part] = gather_word(patch + origin, offsets + depth);
        }
      }
      multiply_step<T>(sums, pixels, [&](int filter, int half) {
        return shared_address(filters) + filter * a.storage.filter_pitch + step * kStepBytes +
               16 * half;
      });
    }

    staged.put(sums, first_row * kTileWidth, 0);
    __syncthreads();
    const int rows = min(kTileHeight, y.h - corner.h) * kTileWidth;
    staged.template finish<T>(
        a.conv.epilogue, a.vector_output, {0, rows, filter_count, first_filter}, [&](int row) {
          return Pixel{corner.n, corner.h + row / kTileWidth, corner.w + row % kTileWidth};
        });
  }
}

}  // namespace

void launch_stem(const Convolution& conv, const Queue& queue) {
  const Image& y = conv.epilogue.y;
  const StemStorage storage(conv);
  const int tile_rows = ceil_div(y.h, kTileHeight), tile_columns = ceil_div(y.w, kTileWidth);
  const StemArguments arguments{conv,
                                storage,
                                PixelIndexer(tile_rows, tile_columns),
                                PixelIndexer(storage.patch_height, storage.patch_width),
                                Divisor(conv.x.c),
                                Divisor(conv.window.w.size),
                                y.n * tile_rows * tile_columns,
                                conv.depth(),
                                conv.padded_depth(),
                                conv.epilogue.allows_vectors(conv.type)};
  const int bytes = static_cast<int>(storage.bytes);
  const int resident = std::min(queue.device.resident_blocks(bytes), kMaxResidentBlocks);
  const LaunchShape shape{dim3(std::min(arguments.tiles, resident * queue.device.multiprocessors),
                               ceil_div(y.c, storage.filters)),
                          dim3(kThreads), bytes};
  with_element_type(conv.type, [&](auto element) {
    using T = decltype(element);
    storage.filters == 32 ? launch<stem_kernel<T, 32>>(shape, queue, arguments)
                          : launch<stem_kernel<T, 64>>(shape, queue, arguments);
  });
}

}  // namespace convpack::cuda
