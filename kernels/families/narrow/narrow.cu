// Windows over few channels, as in the first layers of a detector. A GEMM would load each pixel
// once for each tap, and the copy engine would leave most of each row empty. So a block keeps all
// filters in shared memory, and copies the patch of each of its tiles there once.
#include "kernels/families/narrow/narrow.h"

#include "kernels/families/support/filter_order.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kSide = NarrowLayout::kSide, kFilters = NarrowLayout::kFilters;

template <class T>
using Sums = WarpSums<kSide * kSide, kFilters, SumOf<T>>;

struct NarrowArguments {
  Convolution conv;
  NarrowLayout layout;
  NarrowTile tile;
  PixelIndexer tile_indexer, warp_indexer, depth_indexer;
  Sweep sweep;
  Divisor runs, filter_runs, stride;
  int depth_runs;
};

__device__ int offset_in_row(const NarrowArguments& a, int column, int run) {
  const auto [place, phase] = a.stride.divide(column);
  return (phase * a.layout.phase_width + place) * a.layout.pixel_pitch + run * kVectorBytes;
}

// With one step to spare, which is read but not used.
__device__ void list_offsets(const NarrowArguments& a, int* offsets) {
  for (int i = threadIdx.x; i < 2 * (a.layout.steps + 1); i += blockDim.x) {
    // The padding of the depth meets zero weights, so any run of the window will do.
    const auto [row, column, run] = a.depth_indexer(min(i, a.depth_runs - 1));
    const Pixel step = a.conv.window.tap({}, row, column);
    offsets[i] = step.h * a.layout.row_pitch + offset_in_row(a, step.w, run);
  }
}

template <class T>
__device__ void load_filters(const NarrowArguments& a, uint32_t shared) {
  const int count = a.layout.filter_groups * kFilters * a.filter_runs.value();
#pragma unroll 2
  for (int item = threadIdx.x; item < count; item += blockDim.x) {
    const auto [column, run] = a.filter_runs.divide(item);
    const int filter = filter_of_column(column);
    copy_global_to_shared<kVectorBytes, Fetch::kViaL1>(
        shared + column * a.layout.filter_pitch + run * kVectorBytes,
        static_cast<const T*>(a.conv.weights) + filter * a.conv.filter_stride +
            run * kVectorWidth<T>,
        filter < a.conv.epilogue.y.c && run < a.depth_runs);
  }
}

// The warps divide the rows. A lane keeps to one column for all of those.
template <class T>
__device__ void load_patch(const NarrowArguments& a, char* patch, Pixel origin, int warp) {
  const NarrowLayout& layout = a.layout;
  const Image& x = a.conv.x;
  const bool pads_with_zeros = !kIsByte<T> || a.conv.epilogue.bytes.x_zero_point == 0;
#pragma unroll 1
  for (int item = threadIdx.x % 32; item < layout.patch_width * layout.runs; item += 32) {
    const auto [column, run] = a.runs.divide(item);
    const Pixel first{origin.n, origin.h + warp, origin.w + column};
    const int rows = in_range(first.w, x.w) ? x.h : 0;
    int offset = x.offset(first) + run * kVectorWidth<T>;
    char* target = patch + warp * layout.row_pitch + offset_in_row(a, column, run);
#pragma unroll 2
    for (int row = first.h; row < origin.h + layout.patch_height; row += layout.warps) {
      if (pads_with_zeros || in_range(row, rows)) {
        copy_global_to_shared<kVectorBytes>(
            shared_address(target), static_cast<const T*>(x.data) + offset, in_range(row, rows));
      } else {
        const uint32_t four = 0x01010101u * uint8_t(a.conv.epilogue.bytes.x_zero_point);
        *reinterpret_cast<uint4*>(target) = {four, four, four, four};
      }
      target += layout.warps * layout.row_pitch, offset += layout.warps * x.stride_h;
    }
  }
  commit_copies();
}

// `square` has the warp's group of filters, and its place in the tile.
template <class T>
__device__ void multiply(Sums<T>& sums, const NarrowArguments& a, const char* shared,
                         Pixel square) {
  const NarrowLayout& layout = a.layout;
  const int lane = threadIdx.x % 32, row_step = a.conv.window.h.stride * layout.row_pitch;
  const uint32_t pixels = shared_address(shared) + layout.patch_at +
                          (square.h * kSide + lane / 8 % 2) * row_step +
                          (square.w * kSide + lane % 8) * layout.pixel_pitch;
  const int* offsets = reinterpret_cast<const int*>(shared + layout.offsets_at) + lane / 16;
  uint32_t filters = shared_address(shared) + square.n * kFilters * layout.filter_pitch;
  int offset = *offsets;
#pragma unroll 2
  for (int step = 0; step < layout.steps; ++step, filters += kStepBytes) {
    uint32_t fragments[Sums<T>::kRowTiles][4];
#pragma unroll
    for (int i = 0; i < Sums<T>::kRowTiles; ++i)
      load_fragments(fragments[i], pixels + offset + 2 * i * row_step);
    offset = offsets[2 * step + 2];
    multiply_step<T>(sums, fragments, [&](int filter, int half) {
      return filters + filter * layout.filter_pitch + half * kVectorBytes;
    });
  }
}

// A lane has eight filters of one column. Two rounds halve the epilogue's code and its registers.
template <class T>
__device__ void finish(const Sums<T>& sums, const Epilogue& epilogue, Pixel top, int filter) {
  constexpr int kRows = kSide / 2, kValues = 8 * kRows;
  SumOf<T> all[2 * kValues];
  gather_runs(all, sums);
#pragma unroll 1
  for (int first = top.h; first < top.h + kSide; first += kRows) {
    Pixel pixels[kRows];
    bool exists[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      pixels[i] = {top.n, first + i, top.w}, exists[i] = first + i < epilogue.y.h;
    SumOf<T> values[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = all[i], all[i] = all[kValues + i];
    epilogue.finish<T>(values, pixels, exists, filter, VectorAccess<8>{});
  }
}

template <class T>
__global__ void __launch_bounds__(32 * NarrowLayout::kMaxWarps,
                                  NarrowLayout::kResidentWarps / NarrowLayout::kMaxWarps)
    narrow_kernel(const __grid_constant__ NarrowArguments a) {
  extern __shared__ __align__(16) char shared[];
  const Image& y = a.conv.epilogue.y;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const Pixel square = a.warp_indexer(warp);
  const int filter = square.n * kFilters + first_filter_of_lane();
  const auto corner_of = [&](int tile) {
    const Pixel index = a.tile_indexer(a.sweep(tile));
    return Pixel{index.n, index.h * a.tile.rows, index.w * a.tile.columns};
  };
  const auto start_loading = [&](int tile) {
    load_patch<T>(a, shared + a.layout.patch_at, a.conv.window.origin(corner_of(tile)), warp);
  };
  list_offsets(a, reinterpret_cast<int*>(shared + a.layout.offsets_at));
  wait_for_weights(a.conv.has_constant_weights);
  load_filters<T>(a, shared_address(shared));
  wait_for_previous_kernel();
  start_loading(blockIdx.x);

#pragma unroll 1
  for (int tile = blockIdx.x; tile < a.layout.tiles; tile += gridDim.x) {
    Pixel top = corner_of(tile);
    top.h += square.h * kSide, top.w += square.w * kSide;
    wait_for_copies<0>();
    __syncthreads();
    Sums<T> sums;
    if (y.contains(top.h, top.w)) multiply<T>(sums, a, shared, square);
    __syncthreads();
    if (tile + gridDim.x < a.layout.tiles) start_loading(tile + gridDim.x);
    top.w += threadIdx.x % 32 / 4;
    if (filter < y.c && y.contains(top.h, top.w)) finish<T>(sums, a.conv.epilogue, top, filter);
  }
}

}  // namespace

void launch_narrow(const ConvPlan& plan, const Convolution& conv, const Queue& queue) {
  const NarrowLayout layout(plan, conv, queue.device);
  const NarrowTile tile = kNarrowTiles[plan.tile];
  const NarrowArguments a{conv,
                          layout,
                          tile,
                          PixelIndexer(layout.down, layout.across),
                          PixelIndexer(tile.rows / kSide, tile.columns / kSide),
                          PixelIndexer(conv.window.w.size, layout.runs),
                          Sweep::next(layout.tiles),
                          Divisor(layout.runs),
                          Divisor(2 * layout.steps),
                          Divisor(conv.window.w.stride),
                          conv.taps() * layout.runs};
  const int blocks = std::min(layout.tiles, layout.resident_blocks * queue.device.multiprocessors);
  with_element_type(conv.type, [&](auto element) {
    launch<narrow_kernel<decltype(element)>>({dim3(blocks), dim3(32 * layout.warps), layout.bytes},
                                             queue, a);
  });
}

}  // namespace convpack::cuda
