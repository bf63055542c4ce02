// What the copy engine moves for the resident kernel. One thread asks for each transfer.
#pragma once

#include "kernels/families/gemm_sm90/ptx.cuh"
#include "kernels/families/gemm_sm90/tensor_maps.h"
#include "kernels/families/resident/layout.h"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {

struct ResidentArguments {
  ResidentMaps maps;
  ResidentLayout layout;
  Window window, shortcut_window;
  Epilogue epilogues[kResidentLayers];
  PixelIndexer pixels, rectangles;
  Divisor box_columns;
  Sweep sweep;
  Pixel reach;  // From the first pixel that a rectangle reads to the last.
  int x_height, x_width;
  bool has_constant_weights, pads_with_zero_point, stores_first;
  ResidentLayout::Step steps[ResidentLayout::kMaxSteps];  // In an operand's descriptor.
};

// A block's filters within its group. The grid is blocks of filters, by groups, by blocks of
// pixels.
inline __device__ int first_filter_of(const ResidentArguments& a, int layer, int pass) {
  return (blockIdx.x * a.layout.filters[layer].passes + pass) * ResidentTile::kFilters;
}

// The last block may have fewer.
inline __device__ int passes_of(const ResidentArguments& a, int layer) {
  const ResidentFilters& own = a.layout.filters[layer];
  return min(own.passes,
             ceil_div(own.count - first_filter_of(a, layer, 0), ResidentTile::kFilters));
}

inline __device__ Pixel corner_of(const ResidentArguments& a, int tile) {
  const auto [n, down, across] = a.rectangles(a.sweep(tile));
  return {n, down * (a.layout.tile.pixels / ResidentTile::kColumns),
          across * ResidentTile::kColumns};
}

inline __device__ int first_pixel_of(const ResidentArguments& a, int tile) {
  return a.sweep(tile) * a.layout.tile.pixels;
}

template <class T>
__device__ void load_filters(const ResidentArguments& a, int layer, uint32_t memory,
                             Barrier filled) {
  const ResidentFilters& own = a.layout.filters[layer];
  const int passes = passes_of(a, layer);
  uint32_t target = memory + own.at;
  filled.arrive_expecting(passes * own.pass_bytes);
#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) {
    const int filter = blockIdx.y * own.count + first_filter_of(a, layer, pass);
#pragma unroll 1
    for (int tap = 0; tap < own.taps; ++tap) {
#pragma unroll 1
      for (int slice = 0; slice < own.slices; ++slice) {
        load_box(target, a.maps.filters[layer], filled,
                 {slice * own.slice_bytes / int{sizeof(T)}, 0, 0, kIsByte<T> ? filter / 16 : filter,
                  tap});
        target += ResidentTile::kFilters * own.slice_bytes;
      }
    }
  }
}

// A whole warp calls it, and each lane asks for a line.
inline __device__ void prefetch_table(const ResidentArguments& a, int layer) {
  const Epilogue& epilogue = a.epilogues[layer];
  const ResidentFilters& own = a.layout.filters[layer];
  const int offset = threadIdx.x % 32 * 32;
  const int filter = blockIdx.y * own.count + first_filter_of(a, layer, 0) + offset;
  if (offset >= own.passes * ResidentTile::kFilters || filter >= epilogue.y.c) return;
  for (int row = 0; row < 2; ++row) prefetch_to_l2(epilogue.table + row * epilogue.y.c + filter);
}

// Calls `function` with the first pixel of each box of a halo.
template <class Function>
__device__ void each_phase(const Window& window, Pixel origin, const Function& function) {
#pragma unroll 1
  for (int row = 0; row < window.h.stride; ++row) {
#pragma unroll 1
    for (int column = 0; column < window.w.stride; ++column)
      function(Pixel{origin.n, origin.h + row, origin.w + column});
  }
}

inline __device__ void load_shortcut_tile(const ResidentArguments& a, int tile, uint32_t target,
                                          Barrier filled) {
  const ResidentFilters& own = a.layout.filters[kShortcutLayer];
  const int first = first_pixel_of(a, tile);
  const Pixel origin = a.shortcut_window.origin(a.pixels(first));
#pragma unroll 1
  for (int slice = 0; slice < own.slices; ++slice) {
    const int channel = slice * own.slice_bytes;
    const uint32_t box = target + channel * a.layout.tile.pixels;
    a.maps.shortcut_is_rows ? load_box(box, a.maps.residual, filled, channel, first)
                            : load_taps(box, a.maps.residual, filled, channel, origin, {});
  }
}

// The first tile finds its place before it waits for the previous kernel.
template <class T, bool HasShortcut, bool IsFirst>
__device__ void load_tile(const ResidentArguments& a, int tile, uint32_t target, Barrier filled) {
  const ResidentLayout& layout = a.layout;
  const ResidentFilters& own = layout.filters[kOwnLayer];
  const CUtensorMap& map = a.maps.x;
  filled.arrive_expecting(layout.boxes * layout.box_rows * layout.box_columns * own.slice_bytes +
                          HasShortcut * (layout.stage_bytes - layout.shortcut_at));
  if constexpr (HasShortcut) {
    if constexpr (IsFirst) wait_for_previous_kernel();
    load_shortcut_tile(a, tile, target + layout.shortcut_at, filled);
  }
  const auto each_slice = [&](const auto& load) {
    if constexpr (IsFirst && !HasShortcut) wait_for_previous_kernel();
#pragma unroll 1
    for (int slice = 0; slice < own.slices; ++slice, target += layout.box_bytes)
      load(slice * own.slice_bytes / int{sizeof(T)});
  };
  if (layout.tile.has_halo) {
    const Pixel origin = a.window.origin(corner_of(a, tile));
    return each_phase(a.window, origin, [&](Pixel first) {
      each_slice([&](int channel) {
        load_box(target, map, filled, {channel, first.w, first.h, first.n, int(blockIdx.y)});
      });
    });
  }
  const int first = first_pixel_of(a, tile);
  // Beside a residual, x is most often dead, and its room in L2 is better spent on the results. In
  // 16 bits that gains nothing.
  if (kIsByte<T> && a.maps.x_is_rows && a.epilogues[kOwnLayer].residual_place != Residual::kNone)
    return each_slice([&](int channel) { load_box_once(target, map, filled, channel, first); });
  if (a.maps.x_is_rows)
    return each_slice([&](int channel) { load_box(target, map, filled, channel, first); });
  const Pixel origin = a.window.origin(a.pixels(first));
#pragma unroll 1
  for (int row = 0; row < a.window.h.size; ++row) {
#pragma unroll 1
    for (int column = 0; column < a.window.w.size; ++column) {
      each_slice([&](int channel) {
        load_taps(target, map, filled, channel, origin, a.window.tap({}, row, column));
      });
    }
  }
}

// The engine pads with zeros, which the whole warpgroup then replaces. False if nothing changed.
inline __device__ bool pad_with_zero_point(const ResidentArguments& a, int tile, char* stage) {
  const ResidentLayout& layout = a.layout;
  const ResidentFilters& own = layout.filters[kOwnLayer];
  const uint32_t word = 0x01010101u * uint8_t(a.epilogues[kOwnLayer].bytes.x_zero_point);
  const auto contains = [&](int h, int w) {
    return in_range(h, a.x_height) && in_range(w, a.x_width);
  };
  const auto fill = [&](char* row) {
#pragma unroll 1
    for (int slice = 0; slice < own.slices; ++slice, row += layout.box_bytes) {
#pragma unroll 2
      for (int byte = 0; byte < own.slice_bytes; byte += kVectorBytes)
        *reinterpret_cast<uint4*>(row + byte) = {word, word, word, word};
    }
  };
  const int thread = threadIdx.x % 128;
  if (layout.tile.has_halo) {
    const Pixel origin = a.window.origin(corner_of(a, tile));
    if (contains(origin.h, origin.w) && contains(origin.h + a.reach.h, origin.w + a.reach.w))
      return false;
    each_phase(a.window, origin, [&](Pixel first) {
#pragma unroll 1
      for (int pixel = thread; pixel < layout.box_rows * layout.box_columns; pixel += 128) {
        const auto [row, column] = a.box_columns.divide(pixel);
        if (!contains(first.h + row * a.window.h.stride, first.w + column * a.window.w.stride))
          fill(stage + pixel * own.slice_bytes);
      }
      stage += own.slices * layout.box_bytes;
    });
    return true;
  }
  const Pixel origin = a.window.origin(a.pixels(first_pixel_of(a, tile) + thread));
  const Pixel last = a.window.tap(origin, a.window.h.size - 1, a.window.w.size - 1);
  if (thread >= layout.tile.pixels || (contains(origin.h, origin.w) && contains(last.h, last.w)))
    return true;
  stage += thread * own.slice_bytes;
#pragma unroll 1
  for (int row = 0; row < a.window.h.size; ++row) {
#pragma unroll 1
    for (int column = 0; column < a.window.w.size; ++column) {
      const Pixel source = a.window.tap(origin, row, column);
      if (!contains(source.h, source.w)) fill(stage);
      stage += own.slices * layout.box_bytes;
    }
  }
  return true;
}

// Of so many passes from `first` on, to adjacent patches.
inline __device__ void load_residuals(const ResidentArguments& a, int tile, int first, int passes,
                                      uint32_t patch, Barrier delivered) {
  delivered.arrive_expecting(passes * a.layout.patch_bytes);
#pragma unroll 1
  for (int pass = first; pass < first + passes; ++pass, patch += a.layout.patch_bytes) {
    const int filter = first_filter_of(a, kOwnLayer, pass);
    if (a.layout.tile.has_halo) {
      const Pixel corner = corner_of(a, tile);
      load_box(patch, a.maps.residual, delivered,
               {filter, corner.w, corner.h, corner.n, int(blockIdx.y)});
    } else {
      load_box(patch, a.maps.residual, delivered, filter, first_pixel_of(a, tile));
    }
  }
}

inline __device__ void store_patch(const ResidentArguments& a, int layer, int tile, int pass,
                                   uint32_t patch) {
  const CUtensorMap& map = a.maps.y[layer];
  const int filter = first_filter_of(a, layer, pass);
  if (!a.layout.tile.has_halo) return store_box(map, patch, filter, first_pixel_of(a, tile));
  const Pixel corner = corner_of(a, tile);
  store_box(map, patch, {filter, corner.w, corner.h, corner.n, int(blockIdx.y)});
}

}  // namespace convpack::cuda
