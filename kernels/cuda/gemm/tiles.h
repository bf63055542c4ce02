// What describes an instance of a matrix-product kernel. scripts/kernel_instances.toml lists them,
// and the build writes that list to generated/registry.h.
#pragma once

#include <algorithm>
#include <tuple>

#include "kernels/cuda/choice/plan.h"
#include "kernels/cuda/support/sizes.h"

namespace convpack::cuda {

// Each pipeline stage holds this much of the depth of every pixel and filter of a tile.
constexpr int kSliceBytes = 128;

// The largest cluster that every GPU with clusters supports.
constexpr int kMaxSplits = 8;

struct WarpTile {
  constexpr int threads() const { return 32 * (pixels / warp_pixels) * (filters / warp_filters); }
  constexpr int stage_bytes() const { return (pixels + filters) * kSliceBytes; }

  // The sums reuse the pipeline's memory, and a shallow product needs few stages.
  constexpr int shared_bytes(int slices) const {
    return std::max(std::min(stages, slices) * stage_bytes(), staged_bytes(pixels, filters));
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

  const char* name;
  int pixels, filters;
  int warpgroups;  // Of a team. They divide a tile's pixels.
  int teams;
  int stages;  // At most.
  int resident_blocks;
};

enum class Arithmetic { kFp16, kBf16, kTf32, kFp32, kInt8, kUInt8 };

template <Arithmetic Kind>
using ElementOf =
    std::tuple_element_t<static_cast<int>(Kind),
                         std::tuple<__half, __nv_bfloat16, float, float, int8_t, uint8_t>>;

inline Arithmetic arithmetic_of(const Convolution& conv, const Queue& queue) {
  if (conv.type == DataType::kInt8) return Arithmetic::kInt8;
  if (conv.type == DataType::kUInt8) return Arithmetic::kUInt8;
  if (conv.type == DataType::kFloat16) return Arithmetic::kFp16;
  if (conv.type == DataType::kBFloat16) return Arithmetic::kBf16;
  return queue.allow_tf32 ? Arithmetic::kTf32 : Arithmetic::kFp32;
}

struct GemmInstance {
  Arithmetic arithmetic;
  ConvPath path;
  int tile;
};

using GemmLauncher = void(const Convolution& conv, int splits, const Queue& queue);

// Of kGemmInstances[instance].
GemmLauncher* gemm_launcher(int instance);

inline int depth_slices(const Convolution& conv) {
  return ceil_div(conv.depth(), kSliceBytes / size_of(conv.type));
}

}  // namespace convpack::cuda
