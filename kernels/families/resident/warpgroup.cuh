// One warpgroup of the resident kernel. Its first warp moves its patches, and its second the
// pixels.
#pragma once

#include "generated/wgmma.cuh"
#include "kernels/families/resident/results.cuh"
#include "kernels/families/resident/transfers.cuh"

namespace convpack::cuda {

template <class T, int Pixels, bool HasShortcut>
class ResidentWarpgroup {
  using Sums = SumOf<T>[Pixels / 2];
  using Results = ResidentResults<T, Pixels>;

 public:
  // `warp` counts those of the block. The whole block calls it, and its first loads start.
  __device__ ResidentWarpgroup(const ResidentArguments& a, char* shared, int warp, int layers)
      : a_(a),
        layout_(a.layout),
        shared_(shared),
        memory_(shared_address(shared)),
        number_(warp / 4),
        warp_(warp % 4),
        has_filters_{memory_ + layout_.barriers_at},
        filled_(has_filters_[1 + number_ * ResidentLayout::kBarriers]),
        delivered_(filled_[ResidentLayout::kMaxStages]),
        tile_(blockIdx.z + number_ * gridDim.z) {
    static_assert(ResidentLayout::kBarriers == 4);
    if (elect_one()) {
      filled_[warp_].initialize(1);
      if (warp == 0) has_filters_.initialize(layers + HasShortcut);
    }
    if (threadIdx.x == 32) prefetch_map(a.maps.x), prefetch_map(a.maps.y[layers - 1]);
    if (threadIdx.x == 64 && has_residual()) prefetch_map(a.maps.residual);
    publish_barriers();
    __syncthreads();
    wait_for_weights(a.has_constant_weights);
    if (warp == 3) {
#pragma unroll
      for (int layer = 0; layer < layers; ++layer) {
        if (elect_one()) load_filters<T>(a, layer, memory_, has_filters_);
        prefetch_table(a, layer);
      }
      if constexpr (HasShortcut) {
        if (elect_one()) load_filters<T>(a, kShortcutLayer, memory_, has_filters_);
        prefetch_table(a, kShortcutLayer);
      }
    }
    // Only those who load wait for the previous kernel. The others wait for their loads.
    load_stage</*IsFirst=*/true>(tile_, 0);
    if (loads_residual() && has_tile() && moves_patches()) {
      wait_for_previous_kernel();
      load_residuals(a, tile_, 0, layers > 1 ? passes_of(a, kOwnLayer) : 1, patch_at(0),
                     delivered_);
    }
    if constexpr (kIsByte<T>) copy_lookups(layers);
    has_filters_.wait(0);
    // It would have held up what is needed first.
    if (layout_.stages > 1) load_stage(tile_ + tile_step(), 1);
  }

  // With a residual, two patches take turns, so that the next one is on its way.
  __device__ void run_layer() {
    const int passes = passes_of(a_, kOwnLayer);
#pragma unroll 1
    for (int count = 0, pass = 0; has_tile(); ++count) {
      const Results results = results_of(kOwnLayer, pass);
      const int patch = has_residual() ? count % 2 : 0;
      if (pass == 0) wait_for_pixels();
      compute_residual(pass, patch);
      Sums sums;
      start_products(sums, kOwnLayer, pass, pixels());
      const bool is_last = pass + 1 == passes;
      const int next_tile = is_last ? tile_ + tile_step() : tile_, next = is_last ? 0 : pass + 1;
      if (moves_patches()) {
        wait_for_stores();
        if (loads_residual() && next_tile < layout_.tiles)
          load_residuals(a_, next_tile, next, 1, patch_at(patch ^ 1), delivered_[patch ^ 1]);
      }
      end_products(sums);
      if (is_last || !has_residual()) synchronize();
      if (is_last) release_stage();
      if (loads_residual()) delivered_[patch].wait(count / 2 % 2);
      finish(results, sums, kOwnLayer, pass, patch, true);
      tile_ = next_tile, pass = next;
    }
    leave();
  }

  // Each pass of the first layer has a patch, and together they are the second layer's pixels.
  __device__ void run_both_layers() {
    constexpr int kRowBytes = ResidentTile::kFilters * sizeof(T);
    const int passes = layout_.filters[kOwnLayer].passes,
              next_passes = layout_.filters[kNextLayer].passes;
#pragma unroll 1
    for (int count = 0; has_tile(); ++count, tile_ += tile_step()) {
#pragma unroll 1
      for (int pass = 0; pass < passes; ++pass) {
        const Results results = results_of(kOwnLayer, pass);
        if (pass == 0) wait_for_pixels();
        compute_residual(pass, pass);
        Sums sums;
        start_products(sums, kOwnLayer, pass, pixels());
        end_products(sums);
        if (pass + 1 == passes) synchronize(), release_stage();
        if (pass == 0 && loads_residual()) delivered_.wait(count % 2);
        finish(results, sums, kOwnLayer, pass, pass, a_.stores_first);
      }
#pragma unroll 1
      for (int pass = 0; pass < next_passes; ++pass) {
        const Results results = results_of(kNextLayer, pass);
        Sums sums;
        start_products(sums, kNextLayer, pass,
                       operand_at(patch_at(0), 16, 8 * kRowBytes, kRowBytes));
        if (moves_patches()) wait_for_stores();
        end_products(sums);
        synchronize();
        const int next_tile = tile_ + tile_step();
        if (pass + 1 == next_passes && loads_residual() && next_tile < layout_.tiles &&
            moves_patches()) {
          load_residuals(a_, next_tile, 0, passes, patch_at(0), delivered_);
        }
        finish(results, sums, kNextLayer, pass, passes, true);
      }
    }
    leave();
  }

 private:
  __device__ bool has_residual() const {
    return a_.epilogues[kOwnLayer].residual_place != Residual::kNone;
  }
  __device__ bool loads_residual() const { return has_residual() && !HasShortcut; }
  __device__ bool has_tile() const { return tile_ < layout_.tiles; }
  __device__ int tile_step() const { return layout_.warpgroups * gridDim.z; }
  __device__ bool moves_patches() const { return warp_ == 0 && elect_one(); }
  __device__ void synchronize() const { synchronize_warpgroups<1>(number_); }

  __device__ int stage_at(int stage) const {
    return (number_ * layout_.stages + stage) * layout_.stage_bytes;
  }

  __device__ uint32_t patch_at(int patch) const {
    return memory_ + layout_.patches_at + (number_ * layout_.patches + patch) * layout_.patch_bytes;
  }

  __device__ uint64_t pixels() const {
    const int slice = layout_.filters[kOwnLayer].slice_bytes;
    return operand_at(memory_ + stage_at(stage_), 16, layout_.box_columns * slice, slice);
  }

  // Each warp reads back only its own part of the patch.
  __device__ void compute_residual(int pass, int patch) const {
    if constexpr (HasShortcut) {
      const int slice = layout_.filters[kShortcutLayer].slice_bytes;
      const uint32_t pixels = memory_ + stage_at(stage_) + layout_.shortcut_at;
      const Results results = results_of(kShortcutLayer, pass);
      Sums sums;
      start_products(sums, kShortcutLayer, pass, operand_at(pixels, 16, 8 * slice, slice));
      end_products(sums);
      results.finish_affine(sums, patch_at(patch));
    }
  }

  __device__ void copy_lookups(int layers) const {
    bool has_any = false;
#pragma unroll
    for (int layer = 0; layer < layers; ++layer) {
      const uint8_t* lookup = a_.epilogues[layer].bytes.lookup;
      if (lookup != nullptr) copy_lookup(shared_ + layout_.filters[layer].lookup_at, lookup);
      has_any |= lookup != nullptr;
    }
    if (has_any) __syncthreads();
  }

  template <bool IsFirst = false>
  __device__ void load_stage(int tile, int stage) const {
    if (warp_ == 1 && tile < layout_.tiles && elect_one())
      load_tile<T, HasShortcut, IsFirst>(a_, tile, memory_ + stage_at(stage), filled_[stage]);
  }

  __device__ void wait_for_pixels() const {
    filled_[stage_].wait(parity_);
    if (kIsByte<T> && a_.pads_with_zero_point &&
        pad_with_zero_point(a_, tile_, shared_ + stage_at(stage_))) {
      fence_for_engines();
      synchronize();
    }
  }

  // All four warps must be done with it.
  __device__ void release_stage() {
    load_stage(tile_ + layout_.stages * tile_step(), stage_);
    if (++stage_ == layout_.stages) stage_ = 0, parity_ ^= 1;
  }

  // A warp keeps to one quarter of a multiprocessor. So where filters are few, every other
  // warpgroup has them in the second half of its rows, and drops what lies before them.
  __device__ int idle_warps(int layer, int pass) const {
    const int filters = layout_.filters[layer].count - first_filter_of(a_, layer, pass);
    return filters <= ResidentTile::kFilters / 2 ? number_ % 2 * 2 : 0;
  }

  __device__ Results results_of(int layer, int pass) const {
    const int filters = layout_.filters[layer].count, start = blockIdx.y * filters;
    return Results(a_.epilogues[layer], start + first_filter_of(a_, layer, pass), start + filters,
                   (warp_ - idle_warps(layer, pass)) & 3);
  }

  __device__ void start_products(Sums& sums, int layer, int pass, uint64_t pixels) const {
    const ResidentFilters& own = layout_.filters[layer];
    const int start =
        own.at + pass * own.pass_bytes - 16 * idle_warps(layer, pass) * own.slice_bytes;
    const uint64_t filters = operand_at(memory_ + start, 16, 8 * own.slice_bytes, own.slice_bytes);
    const int first = layer == kOwnLayer ? 0 : own.first_step;
    __syncwarp();
    begin_products();
    start_first_product(WeightOf<T>{}, T{}, sums, filters, pixels);
    commit_products();
    start_steps<8>(sums, filters, pixels, first + 1, first + own.steps);
  }

  // In runs of `Steps` while they last, and then in shorter ones.
  template <int Steps>
  __device__ void start_steps(Sums& sums, uint64_t filters, uint64_t pixels, int step,
                              int end) const {
#pragma unroll 1
    for (; step + Steps <= end; step += Steps) {
      begin_products();
#pragma unroll
      for (int i = 0; i < Steps; ++i) {
        const ResidentLayout::Step& own = a_.steps[step + i];
        start_product(WeightOf<T>{}, T{}, sums, moved_operand(filters, own.filters),
                      moved_operand(pixels, own.pixels), true);
      }
      commit_products();
    }
    if constexpr (Steps > 1) {
      if (step < end) start_steps<(Steps - 1) / 2>(sums, filters, pixels, step, end);
    }
  }

  static __device__ void end_products(Sums& sums) {
    __syncwarp();
    wait_for_products<0>();
#pragma unroll
    for (auto& sum : sums) pin(sum);
  }

  __device__ void finish(const Results& results, Sums& sums, int layer, int pass, int patch,
                         bool stores) const {
    __syncwarp();
    results.finish(sums, patch_at(patch), memory_ + layout_.filters[layer].lookup_at);
    fence_for_engines();
    synchronize();
    if (stores && moves_patches()) store_patch(a_, layer, tile_, pass, patch_at(patch));
  }

  // Shared memory must outlive the engine's reads.
  __device__ void leave() const {
    if (moves_patches()) wait_for_stores();
  }

  const ResidentArguments& a_;
  const ResidentLayout& layout_;
  char* shared_;
  uint32_t memory_;
  int number_, warp_;
  Barrier has_filters_, filled_, delivered_;
  int tile_, stage_ = 0, parity_ = 0;
};

}  // namespace convpack::cuda
