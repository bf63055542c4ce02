// Panels by the copy engine. One thread of the block starts all loads, between its own products.
#pragma once

#include "generated/wgmma.cuh"
#include "kernels/families/attention/on_warpgroups.h"
#include "kernels/families/attention/panels.cuh"
#include "kernels/families/gemm_sm90/matrix_maps.h"
#include "kernels/families/gemm_sm90/ptx.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/sizes.h"

namespace convpack::cuda {

constexpr int kPanelColumns = kPanelWidth / 2;

inline bool allows_warpgroups(DataType type, const Stack& stack, int depth, const Queue& queue) {
  return queue.device.has_wgmma && is_half(type) && depth > 0 && stack.sizes[3].value() == 1 &&
         queue.choice.preferred_kernel != "warps";
}

__device__ __forceinline__ void fetch_panels(uint32_t target, const CUtensorMap& map,
                                             const Matrices& matrices, Stack::Position position,
                                             int row, int column, int panels, Barrier filled) {
  const auto at = [&](int axis) {
    return matrices.strides[axis] != 0 ? position.coordinates[axis] : 0;
  };
#pragma unroll 1
  for (; panels > 0; --panels, target += kPanelBytes, column += kPanelColumns) {
    load_box(target, map, filled, {column, row, at(0), at(1), at(2)});
  }
}

// Stages that go round. Each round of a loop reads one, and then releases it.
class PanelRing {
 public:
  static constexpr int kMostStages = 4, kBarrierBytes = 2 * kMostStages * 8;

  // The whole block calls it. The barriers follow the stages.
  __device__ PanelRing(uint32_t first, int stages, int stage_bytes)
      : first_(first),
        stages_(stages),
        stage_bytes_(stage_bytes),
        filled_{first + stages * stage_bytes} {
    if (threadIdx.x < stages)
      filled_[threadIdx.x].initialize(1), drained(threadIdx.x).initialize(blockDim.x / 32);
    publish_barriers();
    __syncthreads();
  }

  // `load(round, address, barrier)` announces its bytes, and starts their copies.
  template <class Load>
  __device__ void fill(int warp, int rounds, const Load& load) const {
    if (warp != 0 || !elect_one()) return;
#pragma unroll 1
    for (int stage = 0; stage < min(stages_, rounds); ++stage)
      load(stage, first_ + stage * stage_bytes_, filled_[stage]);
  }

  __device__ uint32_t acquire() const {
    __syncwarp();
    filled_[stage_].wait(parity_);
    return first_ + stage_ * stage_bytes_;
  }

  // With stages to spare it refills the one before, for which no other warp need be awaited.
  template <class Load>
  __device__ void release(int warp, int round, int rounds, const Load& load) {
    if (threadIdx.x % 32 == 0) drained(stage_).arrive();
    const int lag = stages_ > 2, next = round - lag + stages_;
    if (warp == 0 && round >= lag && next < rounds && elect_one()) {
      const bool wraps = stage_ < lag;
      const int stage = wraps ? stages_ - 1 : stage_ - lag;
      drained(stage).wait(parity_ ^ wraps);
      load(next, first_ + stage * stage_bytes_, filled_[stage]);
    }
    __syncwarp();
    if (++stage_ == stages_) stage_ = 0, parity_ ^= 1;
  }

 private:
  __device__ Barrier drained(int stage) const { return filled_[kMostStages + stage]; }

  uint32_t first_;
  int stages_, stage_bytes_;
  Barrier filled_;
  int stage_ = 0, parity_ = 0;
};

// Of the rows of two panels. A group of products must have no branch in it.
template <class T, int Steps, int Count>
__device__ __forceinline__ void start_by_rows(float (&sums)[Count], uint32_t a, uint32_t b,
                                              bool adds) {
  begin_products();
#pragma unroll
  for (int offset = 0; offset < Steps * kStepBytes / 16; offset += kStepBytes / 16)
    start_product(T{}, sums, operand_at(a) + offset, operand_at(b) + offset, adds || offset > 0);
  commit_products();
}

}  // namespace convpack::cuda
