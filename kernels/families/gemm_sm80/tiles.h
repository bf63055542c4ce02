// What describes an instance of a matrix-product kernel. scripts/kernel_instances.toml lists them,
// and the build writes that list to generated/registry.h.
#pragma once

#include <algorithm>
#include <tuple>

#include "kernels/families/support/sizes.h"
#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

// Each pipeline stage holds this much of the depth of every pixel and filter of a tile.
constexpr int kSliceBytes = 128;

// See short_sums.cuh.
constexpr int kMostShortDepth = 1 << 14;

struct WarpTile {
  constexpr int threads() const { return 32 * (pixels / warp_pixels) * (filters / warp_filters); }
  constexpr int stage_bytes() const { return (pixels + filters) * kSliceBytes; }

  // The sums reuse the pipeline's memory, and a shallow product needs few stages.
  int shared_bytes(int slices, const Device& device) const {
    return std::max(std::min(device.pipeline_stages(stages), slices) * stage_bytes(),
                    staged_bytes(pixels, filters));
  }

  const char* name;
  int pixels, filters;
  int warp_pixels, warp_filters;
  int stages;
  int resident_blocks;  // That the registers must allow on a multiprocessor.
};

struct WarpgroupTile {
  constexpr int threads() const { return 128 * (1 + warpgroups * teams); }  // One only loads.
  constexpr int stage_bytes() const { return (pixels + filters) * kSliceBytes; }

  // A product has 64. With fewer pixels it reads on into the filters, and those sums are dropped.
  constexpr int rows() const { return round_up(pixels, 64); }

  const char* name;
  int pixels, filters;
  int warpgroups;  // Of a team. They divide a tile's pixels.
  int teams;
  int stages;  // At most.
  int resident_blocks;
};

// Of one team of the halo kernel. Both sides are multiples of 8.
struct WarpgroupHaloTile {
  const char* name;
  int rows, columns, filters;
};

// The weight gradient's tiles. Their columns are taps and channels, and they sum over pixels.
struct WarpGradientTile {
  constexpr int threads() const { return 32 * (columns / warp_columns) * (filters / warp_filters); }
  constexpr int stage_bytes(int element) const { return pixels * (columns + filters) * element; }

  const char* name;
  int columns, filters;
  int warp_columns, warp_filters;
  int pixels;  // Of a stage.
  int stages, resident_blocks;
};

struct WarpgroupGradientTile {
  static constexpr int kPixels = 64;

  constexpr int threads() const { return 128 * (1 + warpgroups); }
  constexpr int stage_bytes() const { return kPixels * (columns + filters) * 2; }

  const char* name;
  int columns, filters;
  int warpgroups;  // They divide the columns.
  int stages;
};

enum class Arithmetic { kFp16, kBf16, kTf32, kFp32, kInt8, kUInt8, kInt16, kUInt16, kFp64 };

template <Arithmetic Kind>
using ElementOf = std::tuple_element_t<
    static_cast<int>(Kind),
    std::tuple<__half, __nv_bfloat16, float, float, int8_t, uint8_t, int16_t, uint16_t, double>>;

inline Arithmetic arithmetic_of(const Convolution& conv, const Queue& queue) {
  if (is_integer(conv.type)) {
    const bool is_signed = lowest_of(conv.type) < 0;
    if (size_of(conv.type) == 1) return is_signed ? Arithmetic::kInt8 : Arithmetic::kUInt8;
    return is_signed ? Arithmetic::kInt16 : Arithmetic::kUInt16;
  }
  if (conv.type == DataType::kFloat64) return Arithmetic::kFp64;
  if (conv.type == DataType::kFloat16) return Arithmetic::kFp16;
  if (conv.type == DataType::kBFloat16) return Arithmetic::kBf16;
  return queue.allow_tf32 && queue.device.has_tf32() ? Arithmetic::kTf32 : Arithmetic::kFp32;
}

struct GemmInstance {
  Arithmetic arithmetic;
  ConvPath path;
  int tile;
};

using GemmLauncher = void(const Convolution& conv, int splits, const Queue& queue);

// Of kGemmInstances[instance].
GemmLauncher* gemm_launcher(int instance);

// Here the convolution's y is the gradient that comes in, and `weights` is where the sums go.
GemmLauncher* gradient_launcher(int instance);

inline int depth_slices(const Convolution& conv) {
  return ceil_div(conv.depth(), kSliceBytes / size_of(conv.type));
}

}  // namespace convpack::cuda
