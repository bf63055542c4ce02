// What the loading and the multiplying warpgroups of a block share.
#pragma once

#include "kernels/families/gemm_sm80/shift_loader.cuh"
#include "kernels/families/gemm_sm90/ptx.cuh"
#include "kernels/families/gemm_sm90/tensor_maps.h"

namespace convpack::cuda {

// Flags, since a switch costs the GPU a load and an indirect jump.
struct Adjustment {
  static Adjustment of(const Convolution& conv) {
    return {conv.has<Gate>(), conv.norm_before() != nullptr, conv.has<PixelNorm>(),
            conv.has<PixelNorm>() ? conv.part<PixelNorm>()->epsilon : 0};
  }

  int gates, rectifies, standardizes;
  float epsilon;
};

template <class Common>
struct WarpgroupArguments {
  TensorMaps maps;
  WarpgroupLayout layout;
  Divisor slices_per_tap;
  int first_joined_slice;
  Window joined_window;
  ShiftLoads shift_loads;
  Adjustment adjustment;
  Overhangs overhangs;
  Common gemm;
};

// Has the copy engine bring one tap of the windows of the pixels from `first` on.
class WindowFetcher {
 public:
  __device__ WindowFetcher(const PixelMap& map, const PixelIndexer& indexer, int first)
      : map_(map), first_(first), origin_(map.planes.origin(map.window, indexer(first))) {}

  static __device__ Voxel step_of(const PixelMap& map, int tap) {
    const auto [rest, column] = map.window_columns.divide(tap);
    const auto [plane, row] = map.window_rows.divide(rest);
    return map.planes.tap(map.window, {}, plane, row, column);
  }

  __device__ void fetch(uint32_t target, Barrier barrier, int channel, Voxel step) const {
    if (map_.is_rows) {
      load_box(target, map_.map, barrier, channel, first_);
    } else if (map_.has_planes) {
      load_volume_taps(target, map_.map, barrier, channel, origin_, step);
    } else {
      load_taps(target, map_.map, barrier, channel, origin_.pixel(), step.pixel());
    }
  }

 private:
  const PixelMap& map_;
  int first_;
  Voxel origin_;
};

// For kernels whose sums need the registers that the loading warpgroup can spare.
constexpr int kLoadingRegisters = 72, kMultiplyingRegisters = 216;

struct Pipeline {
  static constexpr int kMaxStages = WarpgroupLayout::kMaxStages, kMaxWarps = 12;
  static_assert(8 * (2 * kMaxStages + 2 + kMaxWarps) <= WarpgroupLayout::kBarrierBytes);

  __device__ Pipeline(char* shared, int barriers_at, int stages)
      : memory(shared),
        filled{shared_address(shared) + barriers_at},
        drained(filled[kMaxStages]),
        turn(drained[kMaxStages]),
        delivered(turn[2]),
        stages(stages) {}

  // The whole block calls it, with eight warps or more. The lanes of one warp would take turns.
  __device__ void initialize(int warp, int loaders, int team_warps) const {
    static_assert(kMaxStages <= 8);
    if (elect_one()) {
      if (warp < kMaxStages) filled[warp].initialize(loaders), drained[warp].initialize(team_warps);
      if (warp < 2) turn[warp].initialize(team_warps);
      if (warp >= 4) delivered[warp - 4].initialize(1);
    }
    publish_barriers();
    __syncthreads();
  }

  __device__ void advance() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }

  // Past the slices of the other team's tile.
  __device__ void skip(int slices) {
    parity ^= (stage + slices) / stages % 2;
    stage = (stage + slices) % stages;
  }

  char* memory;
  Barrier filled, drained;  // For each stage.
  Barrier turn;             // For each team.
  Barrier delivered;        // For each warp: its residual, and other blocks' sums.
  int stages;
  int stage = 0, parity = 0;
};

}  // namespace convpack::cuda
