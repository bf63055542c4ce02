// A shallow 8-bit layer spends its time on the epilogue, and not on products. Here each warp works
// alone, with its pixels in registers, so that many warps hide each other's latency. A block's
// filters stay in shared memory.
#include "kernels/families/int8/streamed_groups.cuh"
#include "kernels/families/support/launch.cuh"

namespace convpack::cuda {
namespace {

using Layout = StreamLayout;

__device__ int first_pixel_of_warp(const StreamArguments& a, int tile) {
  return a.sweep(tile) * Layout::kThreads + threadIdx.x / 32 * Layout::kPixels;
}

// One thread asks for the rows of x that the block's next tile starts on. Its neighbours ask for
// the rest of its windows.
__device__ void prefetch_next_tile(const StreamArguments& a, int tile) {
  if (!a.prefetches || tile + gridDim.y >= a.layout.tiles || blockIdx.x > 0 || threadIdx.x > 0)
    return;
  const Image& x = a.conv.x;
  const auto offset_of = [&](int pixel) {
    const Pixel origin = a.conv.window.origin(a.indexer(min(pixel, a.pixels - 1)));
    return x.offset({origin.n, min(max(origin.h, 0), x.h - 1), min(max(origin.w, 0), x.w - 1)}) /
           kVectorBytes * kVectorBytes;
  };
  const int next = first_pixel_of_warp(a, tile + gridDim.y), first = offset_of(next),
            end = offset_of(next + Layout::kThreads);
  if (first < end) prefetch_range_to_l2(static_cast<const char*>(x.data) + first, end - first);
}

// The depth has more than half of `Steps`.
template <class T, int Steps, bool Taps, bool Lean>
__global__ void __launch_bounds__(Layout::kThreads, Layout::resident_blocks(Steps, Lean))
    streamed_kernel(const __grid_constant__ StreamArguments a) {
  extern __shared__ __align__(16) char shared[];
  const int first_filter = blockIdx.x * a.layout.groups * Layout::kFilters;
  const int filters = min(a.conv.epilogue.y.c - first_filter, a.layout.groups * Layout::kFilters);
  const bool has_residual = !Lean && a.conv.epilogue.residual_place != Residual::kNone;
  const WarpRows rows(a, shared, first_filter, filters);
  if constexpr (Taps) {
    list_taps(a, reinterpret_cast<int2*>(shared));
    __syncthreads();
  }
  if (blockIdx.y == 0 && threadIdx.x == 0) prefetch_groups(a, first_filter, filters);
  wait_for_previous_kernel();
  load_groups(a, shared + Layout::kTapBytes, first_filter);

#pragma unroll 1
  for (int tile = blockIdx.y; tile < a.layout.tiles; tile += gridDim.y) {
    const int first = first_pixel_of_warp(a, tile);
    Fragments<Steps> pixels;
    if constexpr (Taps) {
      load_taps(pixels, a, first + threadIdx.x % 32 / 4, reinterpret_cast<const int4*>(shared));
    } else {
      load_pixels(pixels, a, first + threadIdx.x % 32 / 4);
    }
    if (has_residual) rows.load_residuals(first);
    prefetch_next_tile(a, tile);
    wait_for_copies<0>();
    tile == blockIdx.y ? __syncthreads() : __syncwarp();
    const char* group = shared + Layout::kTapBytes;
#pragma unroll 1
    for (int filter = 0; filter < filters;
         filter += Layout::kFilters, group += a.layout.group_bytes) {
      GroupSums sums(group);
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
        if (step <= Steps / 2 || step < a.layout.steps)
          sums.add_step<T>(pixels.words[step], group, step);
      }
      finish_group<Lean>(a, sums, group, rows.of_lane() + filter);
    }
    rows.store(first);
  }
}

// A window is too deep for the registers. So they hold the sums of two groups, and one tap after
// another.
template <class T>
__global__ void __launch_bounds__(Layout::kThreads, Layout::kResidentForWindows)
    streamed_window_kernel(const __grid_constant__ StreamArguments a) {
  extern __shared__ __align__(16) char shared[];
  const int first_filter = blockIdx.x * 2 * Layout::kFilters;
  const int filters = min(a.conv.epilogue.y.c - first_filter, 2 * Layout::kFilters);
  const WarpRows rows(a, shared, first_filter, filters);
  const char* groups[] = {shared + Layout::kTapBytes,
                          shared + Layout::kTapBytes + a.layout.group_bytes};
  int2* taps = reinterpret_cast<int2*>(shared);
  list_taps(a, taps);
  if (blockIdx.y == 0 && threadIdx.x == 0) prefetch_groups(a, first_filter, filters);
  wait_for_previous_kernel();
  load_groups(a, shared + Layout::kTapBytes, first_filter);
  wait_for_copies<0>();
  __syncthreads();

#pragma unroll 1
  for (int tile = blockIdx.y; tile < a.layout.tiles; tile += gridDim.y) {
    const int first = first_pixel_of_warp(a, tile);
    const LaneWindows windows(a, first + threadIdx.x % 32 / 4);
    Fragments<2> pixels = windows.wide_tap(taps[0]);
    prefetch_next_tile(a, tile);
    GroupSums sums[] = {GroupSums(groups[0]), GroupSums(groups[1])};
#pragma unroll 3
    for (int step = 0; step < a.layout.steps; step += 2) {
      const Fragments<2> next = windows.wide_tap(taps[step / 2 + 1]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[i % 2].add_step<T>(pixels.words[i / 2], groups[i % 2], step + i / 2);
      pixels = next;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      finish_group<true>(a, sums[i], groups[i], rows.of_lane() + i * Layout::kFilters);
    rows.store(first);
  }
}

LaunchShape shape_of(const Layout& layout) {
  return {dim3(layout.filter_blocks, layout.pixel_blocks), dim3(Layout::kThreads), layout.bytes};
}

template <class T, bool Taps, int Steps = 1>
void launch_instance(const StreamArguments& a, const Queue& queue) {
  if constexpr (Steps < Layout::kMaxSteps) {
    if (a.layout.steps > Steps) return launch_instance<T, Taps, 2 * Steps>(a, queue);
  }
  const LaunchShape shape = shape_of(a.layout);
  a.conv.epilogue.is_lean() ? launch<streamed_kernel<T, Steps, Taps, true>>(shape, queue, a)
                            : launch<streamed_kernel<T, Steps, Taps, false>>(shape, queue, a);
}

}  // namespace

void launch_streamed(const ConvPlan& plan, const Convolution& conv, const Queue& queue) {
  const Image &x = conv.x, &y = conv.epilogue.y, &residual = conv.epilogue.residual;
  const Layout layout(plan, conv, queue.device);
  const auto has_vectors = [&](const Image& image) {
    return image.has_runs_of(kVectorBytes, conv.type);
  };
  const int piece_bytes =
      has_vectors(y) && (conv.epilogue.residual_place == Residual::kNone || has_vectors(residual))
          ? kVectorBytes
          : 8;
  // Where the layer reads all of a dense x.
  const auto& [h, w] = conv.window;
  const bool prefetches = is_matrix(x) && pixel_pitch(x) == x.c &&
                          is_aligned(x.data, kVectorBytes) && h.stride <= h.size &&
                          w.stride <= w.size;
  const StreamArguments a{conv,
                          layout,
                          PixelIndexer(y.h, y.w),
                          Divisor(conv.window.w.size),
                          Sweep::next(layout.tiles),
                          conv.depth(),
                          conv.padded_depth(),
                          has_vectors(x) ? layout.steps / 2 * 2 : 0,
                          y.pixels(),
                          is_matrix(x) && x.pixels() == y.pixels() ? pixel_pitch(x) : 0,
                          pixel_pitch(y),
                          pixel_pitch(residual),
                          prefetches,
                          piece_bytes,
                          Divisor(std::min(y.c, layout.groups * Layout::kFilters) / piece_bytes)};
  with_byte_type(conv.type, [&](auto element) {
    using T = decltype(element);
    if (streams_windows(conv)) return launch<streamed_window_kernel<T>>(shape_of(layout), queue, a);
    streams_taps(conv) ? launch_instance<T, true>(a, queue) : launch_instance<T, false>(a, queue);
  });
}

}  // namespace convpack::cuda
