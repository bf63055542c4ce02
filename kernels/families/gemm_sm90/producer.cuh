// The warpgroup that fills the pipeline, for one tile after another.
#pragma once

#include "kernels/families/gemm_sm90/adjusting.cuh"
#include "kernels/families/support/launch.cuh"

namespace convpack::cuda {

// Of the windows of which a shift's directions are taps.
template <class Arguments>
__device__ Voxel shift_origin(const Arguments& a, Pixel output) {
  const Pixel first = a.maps.pixels.window.origin(output);
  const auto [clip, frame] = a.gemm.shift.frames.divide(first.n);
  return {clip, frame - ShiftRuns::kReach, first.h, first.w};
}

// One thread of each warp drives the copy engine, which also does the window's index arithmetic.
// A single thread would take longer over a small tile's slice than the engine does. Each has stages
// of its own, since a parity tells only one phase from the next.
template <class G>
__device__ void load_by_tensor_maps(const typename G::Arguments& a, Pipeline pipeline, int warp) {
  wait_for_weights(a.gemm.conv.has_constant_weights);
  bool is_first = true;
  for (int tile = blockIdx.x; tile < a.layout.tiles; tile += gridDim.x) {
    const BlockPlace place = tile_place<G>(a.gemm, tile);
    const Pixel pixel = a.gemm.indexer(place.first_pixel);
    const WindowFetcher windows(a.maps.pixels, a.gemm.indexer, place.first_pixel);
    const int end_slice = min(place.first_slice + a.layout.slices_per_split, a.layout.slices);
#pragma unroll 1
    for (int slice = place.first_slice; slice < end_slice; ++slice, pipeline.advance()) {
      if ((pipeline.stage & 3) != warp) continue;
      const auto [tap, part] = a.slices_per_tap.divide(slice);
      Voxel step;
      if constexpr (G::kShifts) {
        step = a.gemm.shift.directions[a.gemm.shift.slices[slice] & 0xff].tap();
      } else {
        step = WindowFetcher::step_of(a.maps.pixels, tap);
      }
      const int channel = place.first_channel + part * G::kSliceChannels;
      const uint32_t stage = shared_address(pipeline.memory) + pipeline.stage * G::kStageBytes;
      const Barrier filled = pipeline.filled[pipeline.stage];
      pipeline.drained[pipeline.stage].wait(pipeline.parity ^ 1);
      filled.arrive_expecting(G::kStageBytes + (G::kAdjusts ? factor_bytes(a.adjustment) : 0));
      load_box(stage + G::kPixels * kSliceBytes, a.maps.filters, filled, part * G::kSliceChannels,
               tap, place.first_filter);
      if (is_first) wait_for_previous_kernel(), is_first = false;
      if constexpr (G::kAdjusts) load_factors(a, pipeline, pixel.n, channel);
      if constexpr (G::kShifts) {
        load_volume_taps(stage, a.maps.pixels.map, filled, channel, shift_origin(a, pixel), step);
      } else if (!G::kAdjusts && slice >= a.first_joined_slice) {
        load_taps(stage, a.maps.side, filled, (slice - a.first_joined_slice) * G::kSliceChannels,
                  a.joined_window.origin(pixel), {});
      } else {
        windows.fetch(stage, filled, channel, step);
      }
    }
  }
}

// Hands stages over once their copies have landed and are fenced, with later ones in flight.
class FencedHandOver {
 public:
  __device__ explicit FencedHandOver(const Pipeline& pipeline) : oldest_(pipeline) {}

  __device__ void add_stage() {
    commit_copies();
    if (++held_ > WarpgroupLayout::kHandOverDelay) keep<WarpgroupLayout::kHandOverDelay>();
  }

  template <int Stages>
  __device__ void keep() {
    wait_for_copies<Stages>();
    for (; held_ > Stages; --held_, oldest_.advance()) {
      fence_for_engines();
      oldest_.filled[oldest_.stage].arrive();
    }
  }

 private:
  Pipeline oldest_;
  int held_ = 0;
};

// Where a shift changes within a slice, it is too fine for the engine, and all threads load pixels.
template <class G, bool Fences>
__device__ void load_shifted(const typename G::Arguments& a, Pipeline pipeline, int warp) {
  FencedHandOver hand_over(pipeline);
  for (int tile = blockIdx.x; tile < a.layout.tiles; tile += gridDim.x) {
    const BlockPlace place = tile_place<G>(a.gemm, tile);
    typename G::ShiftedPixels pixels(a.gemm, place);
    const Voxel origin = shift_origin(a, a.gemm.indexer(place.first_pixel));
    const int end_slice = min(place.first_slice + a.layout.slices_per_split, a.layout.slices);
    uint64_t threads_slices = a.shift_loads.by_threads >> place.first_slice;
    if (tile == blockIdx.x) wait_for_previous_kernel();
    for (int slice = place.first_slice; slice < end_slice; ++slice, pipeline.advance()) {
      char* stage = pipeline.memory + pipeline.stage * G::kStageBytes;
      const Barrier filled = pipeline.filled[pipeline.stage];
      const bool by_threads = Fences || threads_slices & 1;
      threads_slices >>= 1;
      pipeline.drained[pipeline.stage].wait(pipeline.parity ^ 1);
      __syncwarp();
      if (warp == (slice & 3) && elect_one()) {  // The warps take turns.
        const int channel = slice * G::kSliceChannels;
        filled.arrive_expecting(by_threads ? G::kFilters * kSliceBytes : G::kStageBytes);
        if (!by_threads) {
          load_volume_taps(shared_address(stage), a.maps.pixels.map, filled, channel, origin,
                           pixels.tap());
        }
        load_box(shared_address(stage) + G::kPixels * kSliceBytes, a.maps.filters, filled, channel,
                 0, place.first_filter);
      }
      if (!by_threads) {
        pixels.skip(slice);
      } else if (a.shift_loads.fetches_lines) {
        pixels.template load<Fetch::kLines>(stage, slice);
      } else {
        pixels.load(stage, slice);
      }
      if constexpr (Fences) {
        hand_over.add_stage();
      } else {
        filled.arrive_after_copies();
      }
    }
  }
  commit_copies();
  hand_over.keep<0>();
}

}  // namespace convpack::cuda
