// What the copy engine moves for the resident kernel. One thread asks for each transfer.
#pragma once

#include "kernels/families/gemm_sm90/ptx.cuh"
#include "kernels/families/gemm_sm90/tensor_maps.h"
#include "kernels/families/resident/layout.h"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {

struct ResidentArguments {
  ResidentMaps maps;
  ResidentLayout layout;
  Window window;
  Epilogue epilogue;
  PixelIndexer pixels, rectangles;
  Divisor box_columns;
  Sweep sweep;
  Pixel reach;  // From the first pixel that a rectangle reads to the last.
  int x_height, x_width, group_filters;
  bool has_constant_weights, pads_with_zero_point;
  ResidentLayout::Step steps[ResidentLayout::kMaxSteps];  // In an operand's descriptor.
};

// A block's filters within its group. The grid is blocks of filters, by groups, by blocks of
// pixels.
inline __device__ int first_filter_of(const ResidentArguments& a, int pass) {
  return (blockIdx.x * a.layout.passes + pass) * ResidentTile::kFilters;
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
__device__ void load_filters(const ResidentArguments& a, int passes, uint32_t target,
                             Barrier filled) {
  const ResidentLayout& layout = a.layout;
  filled.arrive_expecting(passes * layout.pass_bytes);
#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) {
    const int filter = blockIdx.y * a.group_filters + first_filter_of(a, pass);
#pragma unroll 1
    for (int tap = 0; tap < a.window.taps(); ++tap) {
#pragma unroll 1
      for (int slice = 0; slice < layout.slices; ++slice) {
        load_box(target, a.maps.filters, filled,
                 {slice * layout.slice_bytes / int{sizeof(T)}, 0, 0,
                  kIsByte<T> ? filter / 16 : filter, tap});
        target += ResidentTile::kFilters * layout.slice_bytes;
      }
    }
  }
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

template <class T>
__device__ void load_tile(const ResidentArguments& a, int tile, uint32_t target, Barrier filled) {
  const ResidentLayout& layout = a.layout;
  const CUtensorMap& map = a.maps.x;
  filled.arrive_expecting(layout.boxes * layout.box_rows * layout.box_columns * layout.slice_bytes);
  const auto each_slice = [&](const auto& load) {
#pragma unroll 1
    for (int slice = 0; slice < layout.slices; ++slice, target += layout.box_bytes)
      load(slice * layout.slice_bytes / int{sizeof(T)});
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
  const uint32_t word = 0x01010101u * uint8_t(a.epilogue.bytes.x_zero_point);
  const auto contains = [&](int h, int w) {
    return in_range(h, a.x_height) && in_range(w, a.x_width);
  };
  const auto fill = [&](char* row) {
#pragma unroll 1
    for (int slice = 0; slice < layout.slices; ++slice, row += layout.box_bytes) {
#pragma unroll 2
      for (int byte = 0; byte < layout.slice_bytes; byte += kVectorBytes)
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
          fill(stage + pixel * layout.slice_bytes);
      }
      stage += layout.slices * layout.box_bytes;
    });
    return true;
  }
  const Pixel origin = a.window.origin(a.pixels(first_pixel_of(a, tile) + thread));
  const Pixel last = a.window.tap(origin, a.window.h.size - 1, a.window.w.size - 1);
  if (thread >= layout.tile.pixels || (contains(origin.h, origin.w) && contains(last.h, last.w)))
    return true;
  stage += thread * layout.slice_bytes;
#pragma unroll 1
  for (int row = 0; row < a.window.h.size; ++row) {
#pragma unroll 1
    for (int column = 0; column < a.window.w.size; ++column) {
      const Pixel source = a.window.tap(origin, row, column);
      if (!contains(source.h, source.w)) fill(stage);
      stage += layout.slices * layout.box_bytes;
    }
  }
  return true;
}

inline __device__ void load_residual(const ResidentArguments& a, int tile, int pass, uint32_t patch,
                                     Barrier delivered) {
  const int filter = first_filter_of(a, pass);
  delivered.arrive_expecting(a.layout.patch_bytes);
  if (!a.layout.tile.has_halo)
    return load_box(patch, a.maps.residual, delivered, filter, first_pixel_of(a, tile));
  const Pixel corner = corner_of(a, tile);
  load_box(patch, a.maps.residual, delivered,
           {filter, corner.w, corner.h, corner.n, int(blockIdx.y)});
}

inline __device__ void store_patch(const ResidentArguments& a, int tile, int pass, uint32_t patch) {
  const int filter = first_filter_of(a, pass);
  if (!a.layout.tile.has_halo) return store_box(a.maps.y, patch, filter, first_pixel_of(a, tile));
  const Pixel corner = corner_of(a, tile);
  store_box(a.maps.y, patch, {filter, corner.w, corner.h, corner.n, int(blockIdx.y)});
}

}  // namespace convpack::cuda
