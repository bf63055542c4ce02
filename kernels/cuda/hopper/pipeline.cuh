// What the loading and the multiplying warpgroups of a block share.
#pragma once

#include "kernels/cuda/gemm/shift_loader.cuh"
#include "kernels/cuda/hopper/ptx.cuh"
#include "kernels/cuda/hopper/tensor_maps.h"

namespace convpack::cuda {

template <class Common>
struct WarpgroupArguments {
  TensorMaps maps;
  WarpgroupLayout layout;
  Divisor slices_per_tap;
  int first_joined_slice;
  Window joined_window;
  Common gemm;
};

template <class Arguments>
__device__ bool is_loaded_by_threads(const Arguments& a, int slice) {
  return !a.maps.pixels_are_rows || a.gemm.shift.moved_slices >> slice & 1;
}

struct Pipeline {
  static constexpr int kMaxStages = WarpgroupLayout::kMaxStages, kMaxWarps = 12;
  static_assert(8 * (2 * kMaxStages + 2 + kMaxWarps) <= WarpgroupLayout::kBarrierBytes);

  __device__ Pipeline(char* shared, const WarpgroupLayout& layout)
      : memory(shared),
        filled{shared_address(shared) + layout.barriers_at},
        drained(filled[kMaxStages]),
        turn(drained[kMaxStages]),
        delivered(turn[2]),
        stages(layout.stages) {}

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
