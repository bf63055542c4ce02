// A network's first convolution. Its few channels leave nothing to load 16 bytes at a time, so a
// block copies a patch of the image to shared memory once, four channels to a pixel. Any order of
// the depth gives the same sums, so a lane takes 8 adjacent bytes of that as its share of a step.
// The weights stay in shared memory while the block works through its tiles.
#include "kernels/families/stem/stem.h"

#include "kernels/families/stem/picture.cuh"
#include "kernels/families/support/filter_order.cuh"
#include "kernels/families/support/integers.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/pairs.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kChannels = StemLayout::kChannels, kMaxThreads = kStemThreads[0];
constexpr int kRows = 4;  // Of a warp's 32 pixels, that a lane has sums of.

constexpr int resident_blocks(int filters) { return filters == 32 ? 3 : 2; }

// The first and the last have no residual.
enum class Output { kRuns, kAny, kPooled };

struct StemArguments {
  Convolution conv;
  StemLayout layout;
  PixelIndexer tile_indexer;
  Sweep sweep;
  Divisor width, output_width, window_columns, loading_columns;
  int loading_rows;  // Of the patch, that the block loads at once.
  int tiles;
  int result_height, result_width;  // Of the whole convolution.
  Picture picture;
};

// For each word of each step.
template <class T>
__device__ void list_offsets(const StemArguments& a, int* offsets) {
  constexpr int kPixelBytes = kChannels * sizeof(T);
  for (int i = threadIdx.x; i < 8 * a.layout.steps; i += blockDim.x) {
    // The padding of the depth meets zero weights, so any tap of the window will do.
    const auto [row, column] =
        a.window_columns.divide(min(4 * i / kPixelBytes, a.conv.window.taps() - 1));
    const Pixel step = a.conv.window.tap({}, row, column);
    offsets[i] = (step.h * a.layout.patch_width + step.w) * kPixelBytes + 4 * i % kPixelBytes;
  }
}

// In the order in which the lanes read them: by step, by 16 filters, by lane, by 8 filters.
template <class T, int Filters>
__device__ void load_filters(const StemArguments& a, char* target, int first_filter) {
  constexpr int kWidth = 8 / sizeof(T), kInFlight = 7;
  const int count = a.layout.steps * Filters * 4, channels = a.conv.x.c;
  for (int first = threadIdx.x; first < count; first += kInFlight * blockDim.x) {
    Run<T, kWidth> runs[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const unsigned i = first + j * blockDim.x, lane = i / 2 % 32;
      const int filter =
          first_filter + filter_of_column(i / 64 % (Filters / 16) * 16 + i % 2 * 8 + lane / 4);
      const int depth = (i / (4 * Filters) * 4 + lane % 4) * kWidth;
      const T* source = static_cast<const T*>(a.conv.weights) + filter * a.conv.filter_stride;
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        const int tap = depth / kChannels + k / kChannels,
                  channel = depth % kChannels + k % kChannels;
        const bool exists =
            filter < a.conv.epilogue.y.c && tap < a.conv.window.taps() && channel < channels;
        runs[j].element[k] = exists ? source[tap * channels + channel] : T{};
      }
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const int i = first + j * blockDim.x;
      if (i < count) runs[j].store(reinterpret_cast<T*>(target + 8 * i));
    }
  }
}

// A thread keeps to one column, and so has little to work out for each pixel.
template <class T>
__device__ void load_patch(const StemArguments& a, char* patch, Pixel origin) {
  constexpr int kInFlight = 5;
  const int height = a.layout.patch_height, width = a.layout.patch_width, step = a.loading_rows;
  const auto [first_row, first_column] = a.loading_columns.divide(threadIdx.x);
  if (first_row >= step) return;
#pragma unroll 1
  for (int column = first_column; column < width; column += blockDim.x) {
#pragma unroll 1
    for (int first = first_row; first < height; first += kInFlight * step) {
      PictureColumn<T, kInFlight> pixels;
      pixels.fetch(a.picture, {origin.n, origin.h + first, origin.w + column}, step,
                   origin.h + height);
      T* target = reinterpret_cast<T*>(patch) + kChannels * (first * width + column);
      pixels.hand_over(a.picture, [&](int i, const auto& pixel) {
        if (first + i * step < height) pixel.store(target + i * kChannels * step * width);
      });
    }
  }
}

// The threads of a row of the patch share the rows that they would load.
__device__ void prefetch_patch(const StemArguments& a, Pixel origin) {
  const auto [row, column] = a.loading_columns.divide(threadIdx.x);
  const int down = row + column % 8 * a.loading_rows;
  if (down < a.layout.patch_height)
    a.picture.prefetch({origin.n, origin.h + down, origin.w + column});
}

template <class T, class Sums>
__device__ void multiply(Sums& sums, const StemArguments& a, const char* shared,
                         const int (&windows)[kRows]) {
  const int2* offsets =
      reinterpret_cast<const int2*>(shared + a.layout.offsets_at) + threadIdx.x % 4;
  const uint4* filters = reinterpret_cast<const uint4*>(shared) + threadIdx.x % 32;
#pragma unroll 2
  for (int step = 0; step < a.layout.steps; ++step, filters += 16 * Sums::kColumnTiles) {
    uint32_t pixels[Sums::kRowTiles][4];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      // Two loads, since the tensor cores want these in registers that are not adjacent.
      const int2 pair = offsets[4 * step];
      const auto* words = reinterpret_cast<const uint32_t*>(shared + windows[i] + pair.x);
      pixels[i / 2][i % 2] = words[0];
      pixels[i / 2][i % 2 + 2] =
          kIsByte<T> ? *reinterpret_cast<const uint32_t*>(shared + windows[i] + pair.y) : words[1];
    }
#pragma unroll
    for (int i = 0; i < Sums::kRowTiles; ++i) round_operands<T>(pixels[i]);
#pragma unroll
    for (int j = 0; j < Sums::kColumnTiles; j += 2) {
      const uint4 words = filters[16 * j];
      uint32_t b[] = {words.x, words.y, words.z, words.w};
      multiply_by_sixteen<T>(sums, j, pixels, b);
    }
  }
}

template <class T, int Filters>
__device__ void pool_results(const StemArguments& a, const T* results, Pixel corner,
                             int first_filter) {
  constexpr int kLanes = Filters / kVectorWidth<T>;
  using Words = Run<uint32_t, 4>;
  const StemLayout& layout = a.layout;
  const Image& y = a.conv.epilogue.y;
  const int column = threadIdx.x % kLanes * kVectorWidth<T>;
  if (first_filter + column >= y.c) return;
  for (int i = threadIdx.x / kLanes; i < layout.output_height * layout.output_width;
       i += blockDim.x / kLanes) {
    const auto [down, across] = a.output_width.divide(i);
    const Pixel pixel{corner.n, corner.h + down, corner.w + across};
    if (!y.contains(pixel.h, pixel.w)) continue;
    const Pixel origin = layout.pool.origin(pixel);
    const T* window = results + column +
                      (down * layout.pool.h.stride * layout.width + across * layout.pool.w.stride) *
                          layout.result_pitch;
    const uint32_t lowest = narrowed<T>(-INFINITY, -INFINITY);
    Words largest{{lowest, lowest, lowest, lowest}};
    const int rows = min(layout.pool.h.size, a.result_height - origin.h);
    const int columns = min(layout.pool.w.size, a.result_width - origin.w);
#pragma unroll 1
    for (int r = max(0, -origin.h); r < rows; ++r) {
#pragma unroll
      for (int s = 0; s < PoolAfter::kMaxSize; ++s) {
        if (s < -origin.w || s >= columns) continue;
        const Words x = Words::load(reinterpret_cast<const uint32_t*>(
            window + (r * layout.width + s) * layout.result_pitch));
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          largest.element[k] =
              as_bits(__hmax2_nan(as_pair<T>(largest.element[k]), as_pair<T>(x.element[k])));
        }
      }
    }
    largest.store(reinterpret_cast<uint32_t*>(y.at<T>(pixel, first_filter + column)));
  }
}

// Of a lane's `row`th pixel, within the tile.
__device__ int index_of(int row) { return threadIdx.x / 32 * 32 + 8 * row + threadIdx.x % 32 / 4; }

// Eight filters of each of a lane's pixels.
template <class T, Output Mode>
__device__ void finish(const StemArguments& a, const SumOf<T> (&sums)[8 * kRows], Pixel corner,
                       int filter, T* results, uint32_t lookup) {
  const Epilogue& epilogue = a.conv.epilogue;
  float values[8 * kRows];
  if constexpr (Mode != Output::kAny)
    epilogue.transform<T>(values, sums, filter, VectorAccess<8>{});
  uint32_t words[2 * kRows];
  if constexpr (kIsByte<T> && Mode == Output::kRuns) {
    epilogue.bytes.to_steps(values);
    Requantization::saturate(words, values);
    to_stored_bytes<T>(words, epilogue.bytes.lookup != nullptr, lookup);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const auto [down, across] = a.width.divide(index_of(i));
    const Pixel pixel{corner.n, corner.h + down, corner.w + across};
    const bool exists = down < a.layout.height && epilogue.y.contains(pixel.h, pixel.w);
    if constexpr (Mode == Output::kPooled) {
      epilogue.rounded<T, 8>(values + 8 * i).store(results + index_of(i) * a.layout.result_pitch);
    } else if constexpr (Mode == Output::kRuns && kIsByte<T>) {
      if (exists)
        *reinterpret_cast<uint2*>(epilogue.y.at<T>(pixel, filter)) = {words[2 * i],
                                                                      words[2 * i + 1]};
    } else if constexpr (Mode == Output::kRuns) {
      if (exists) epilogue.rounded<T, 8>(values + 8 * i).store(epilogue.y.at<T>(pixel, filter));
    } else {
      epilogue.finish<T>(reinterpret_cast<const SumOf<T>(&)[8]>(sums[8 * i]), {pixel}, {exists},
                         filter, StridedAccess<8>{epilogue.y.c - filter});
    }
  }
}

template <class T, int Filters, Output Mode>
__global__ void __launch_bounds__(kMaxThreads, resident_blocks(Filters))
    stem_kernel(const __grid_constant__ StemArguments a) {
  using Sums = WarpSums<32, Filters, SumOf<T>>;
  extern __shared__ __align__(Requantization::kLookupBytes) char stem_memory[];
  char* const shared = stem_memory;
  const StemLayout& layout = a.layout;
  const Epilogue& epilogue = a.conv.epilogue;
  const Window& window = a.conv.window;
  const int first_filter = blockIdx.y * Filters;
  T* results = reinterpret_cast<T*>(shared + layout.results_at);

  int windows[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const auto [row, column] = a.width.divide(min(index_of(i), layout.height * layout.width - 1));
    windows[i] =
        layout.patch_at + (row * window.h.stride * layout.patch_width + column * window.w.stride) *
                              kChannels * sizeof(T);
  }
  list_offsets<T>(a, reinterpret_cast<int*>(shared + layout.offsets_at));

  const auto corner_of = [&](int tile) {
    const Pixel index = a.tile_indexer(a.sweep(tile));
    return Pixel{index.n, index.h * layout.output_height, index.w * layout.output_width};
  };
  const auto origin_of = [&](int tile) {
    return window.origin(layout.pool.origin(corner_of(tile)));
  };
  prefetch_patch(a, origin_of(blockIdx.x));
  wait_for_weights(a.conv.has_constant_weights);
  load_filters<T, Filters>(a, shared, first_filter);
  wait_for_previous_kernel();
  if (kIsByte<T> && epilogue.bytes.lookup != nullptr)
    copy_lookup(shared + layout.lookup_at, epilogue.bytes.lookup);

  for (int tile = blockIdx.x; tile < a.tiles; tile += gridDim.x) {
    const Pixel corner = corner_of(tile);
    load_patch<T>(a, shared + layout.patch_at, origin_of(tile));
    if (tile + gridDim.x < a.tiles) prefetch_patch(a, origin_of(tile + gridDim.x));
    __syncthreads();
    Sums sums;
    multiply<T>(sums, a, shared, windows);

#pragma unroll
    for (int group = 0; group < Filters / 32; ++group) {
      const int column = 32 * group + first_filter_of_lane(), filter = first_filter + column;
      if (filter >= epilogue.y.c) continue;
      SumOf<T> values[8 * kRows];
      gather_runs(values, sums, group);
      finish<T, Mode>(a, values, corner, filter, results + column,
                      shared_address(shared) + layout.lookup_at);
    }
    __syncthreads();
    if constexpr (Mode == Output::kPooled)
      pool_results<T, Filters>(a, results, corner, first_filter);
  }
}

template <class T, Output Mode>
void launch_instance(const LaunchShape& shape, const StemArguments& a, const Queue& queue) {
  a.layout.filters == 32 ? launch<stem_kernel<T, 32, Mode>>(shape, queue, a)
                         : launch<stem_kernel<T, 64, Mode>>(shape, queue, a);
}

}  // namespace

void launch_stem(const ConvPlan& plan, const Convolution& conv, const Queue& queue) {
  const Image& y = conv.epilogue.y;
  const StemLayout layout(plan, conv, queue.device);
  const int down = ceil_div(y.h, layout.output_height), across = ceil_div(y.w, layout.output_width);
  const int tiles = y.n * down * across, threads = kStemThreads[plan.tile];
  const int loading_columns = std::min(layout.patch_width, threads);
  const bool pools = conv.pool_after() != nullptr;
  const StemArguments a{conv,
                        layout,
                        PixelIndexer(down, across),
                        Sweep::next(tiles),
                        Divisor(layout.width),
                        Divisor(layout.output_width),
                        Divisor(conv.window.w.size),
                        Divisor(loading_columns),
                        threads / loading_columns,
                        tiles,
                        pools ? conv.pool_after()->height : y.h,
                        pools ? conv.pool_after()->width : y.w,
                        Picture(conv)};
  const int resident = std::min(queue.device.resident_blocks(layout.bytes),
                                resident_blocks(layout.filters) * kMaxThreads / threads);
  const LaunchShape shape{
      dim3(std::min(tiles, resident * queue.device.multiprocessors), ceil_div(y.c, layout.filters)),
      dim3(threads), layout.bytes};
  if (pools) {
    return with_half_type(conv.type, [&](auto element) {
      launch_instance<decltype(element), Output::kPooled>(shape, a, queue);
    });
  }
  with_element_type(conv.type, [&](auto element) {
    using T = decltype(element);
    conv.epilogue.allows_vectors(conv.type) && y.c % 8 == 0 &&
            conv.epilogue.residual_place == Residual::kNone
        ? launch_instance<T, Output::kRuns>(shape, a, queue)
        : launch_instance<T, Output::kAny>(shape, a, queue);
  });
}

}  // namespace convpack::cuda
