// From one warp's sums to memory, in patches of kPatchRows pixels. The copy engine brings a patch
// of the residual to shared memory, the warp replaces it with results, and the engine takes it
// away.
#pragma once

#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/support/pairs.cuh"

namespace convpack::cuda {

template <class G>
class WarpEpilogue {
  using T = typename G::Element;
  using Sums = float[G::kProducts][G::kFilters / 2];
  static constexpr int kColumns = G::kFilters < kSliceChannels ? G::kFilters : kSliceChannels;
  static constexpr int kAcross = G::kFilters / kColumns, kPatches = G::kProducts * kAcross;
  static constexpr int kValues = kColumns / 2;  // Of a patch, in each lane.
  static constexpr int kSumBytes = 32 * sizeof(Sums);

 public:
  // `warp` counts the multiplying warps of the block.
  __device__ WarpEpilogue(const typename G::Arguments& a, const Pipeline& pipeline, int warp)
      : a_(a),
        epilogue_(a.gemm.conv.epilogue),
        warp_(warp),
        memory_(pipeline.memory),
        delivered_(pipeline.delivered[warp]) {}

  // Starts the loads that `finish` needs. The whole warpgroup calls it.
  __device__ void prepare(const BlockPlace& place) {
    place_ = place;
    table_is_new_ = place.first_filter != table_filter_;
    if (table_is_new_) load_table();
    if (lane() != 0 || !is_finisher() || !expects_delivery()) return;
    int bytes = (splits() - 1) * kSumBytes;
    if (has_residual()) {
      wait_for_stores();
#pragma unroll
      for (int patch = 0; patch < kPatches; ++patch) {
        if (!exists(patch)) continue;
        load_box(address(patch), a_.maps.residual, delivered_, filter(patch), pixel(patch));
        bytes += kPatchBytes;
      }
    }
    delivered_.arrive_expecting(bytes);
  }

  __device__ void finish(Sums& sums) {
    if (!is_finisher()) send(sums);
    if (table_is_new_) {
      wait_for_copies<0>();
      synchronize_warpgroup(warp_ / 4);
    }
    if (!is_finisher()) return;
    if (expects_delivery()) delivered_.wait(parity_), parity_ ^= 1;
    if (splits() > 1) add_received(sums);
    if (lane() == 0) wait_for_stores();
    __syncwarp();
    // A loop, so that the activations' code is there once.
#pragma unroll 1
    for (int patch = 0; patch < kPatches; ++patch) {
      if (!exists(patch)) continue;
      float values[kValues];
      take<0>(values, sums, patch);
      finish_patch(values, patch);
    }
  }

  // Shared memory must outlive the engine's reads.
  __device__ void leave() const {
    if (lane() == 0) wait_for_stores();
  }

 private:
  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int splits() { return G::kTeams == 1 ? gridDim.y : 1; }

  // Where blocks share a tile, each finishes the rows of some of the warps.
  __device__ int finisher() const { return warp_ & (splits() - 1); }
  __device__ bool is_finisher() const { return splits() == 1 || finisher() == blockIdx.y; }

  __device__ bool has_residual() const { return epilogue_.residual_place != Residual::kNone; }
  __device__ bool expects_delivery() const { return has_residual() || splits() > 1; }

  __device__ int pixel(int patch) const {
    const int product = warp_ / 4 % G::kWarpgroups * G::kProducts + patch / kAcross;
    return place_.first_pixel + 64 * product + warp_ % 4 * kPatchRows;
  }

  __device__ int filter(int patch) const {
    return place_.first_filter + patch % kAcross * kColumns;
  }

  __device__ bool exists(int patch) const {
    return pixel(patch) < place_.first_pixel + place_.pixels &&
           patch % kAcross * kColumns < place_.filters;
  }

  __device__ uint32_t address(int patch) const {
    return shared_address(memory_) + a_.layout.patches_at +
           (warp_ * kPatches + patch) * kPatchBytes;
  }

  // Two scales and two biases for each pair of filters; then the same for the post-affine.
  __device__ float4* table() const {
    const int affines = 1 + epilogue_.post_affine;
    return reinterpret_cast<float4*>(memory_ + a_.layout.table_at) +
           warp_ / 4 * affines * (G::kFilters / 2);
  }

  __device__ void load_table() {
    if (table_filter_ >= 0) synchronize_warpgroup(warp_ / 4);
    table_filter_ = place_.first_filter;
    for (int i = threadIdx.x % 128; i < (1 + epilogue_.post_affine) * G::kFilters; i += 128) {
      const int row = i / G::kFilters * 2 + i % 2, column = i % G::kFilters / 2 * 2;
      copy_global_to_shared<8>(shared_address(table()) + 8 * i,
                               epilogue_.table + row * epilogue_.y.c + table_filter_ + column,
                               column < place_.filters);
    }
    commit_copies();
  }

  // Where the sums of the finisher's `sender`th neighbour go, from the start of shared memory.
  __device__ int inbox(int sender) const {
    const int own_warp = warp_ >> (__ffs(splits()) - 1);
    return a_.layout.inbox_at + (own_warp * (splits() - 1) + sender) * kSumBytes + 16 * lane();
  }

  __device__ void send(const Sums& sums) const {
    const int sender = blockIdx.y - (blockIdx.y > finisher());
    const uint32_t target = in_block(finisher(), shared_address(memory_) + inbox(sender));
    const uint32_t barrier = in_block(finisher(), delivered_.address);
#pragma unroll
    for (int i = 0; i < G::kProducts * G::kFilters / 2; i += 4) {
      send_four(target + 128 * i, &sums[i / (G::kFilters / 2)][i % (G::kFilters / 2)], barrier);
    }
  }

  __device__ void add_received(Sums& sums) const {
#pragma unroll 1
    for (int sender = 0; sender < splits() - 1; ++sender) {
#pragma unroll
      for (int i = 0; i < G::kProducts * G::kFilters / 2; i += 4) {
        const float4 part = *reinterpret_cast<const float4*>(memory_ + inbox(sender) + 128 * i);
        float* own = &sums[i / (G::kFilters / 2)][i % (G::kFilters / 2)];
        own[0] += part.x, own[1] += part.y, own[2] += part.z, own[3] += part.w;
      }
    }
  }

  // Registers have no addresses, so each patch has a branch of its own.
  template <int Patch>
  __device__ void take(float (&values)[kValues], Sums& sums, int patch) const {
    if constexpr (Patch + 1 < kPatches) {
      if (patch != Patch) return take<Patch + 1>(values, sums, patch);
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      asm volatile("mov.f32 %0, %1;"
                   : "=f"(values[i])
                   : "f"(sums[Patch / kAcross][Patch % kAcross * kValues + i]));
    }
    affine(values, Patch % kAcross * kColumns / 2);
  }

  __device__ void affine(float (&values)[kValues], int first_pair) const {
    const float4* pairs = table() + first_pair + lane() % 4;
#pragma unroll
    for (int i = 0; i < kValues; i += 4) {
      const float4 pair = pairs[i];
      values[i] = values[i] * pair.x + pair.z, values[i + 1] = values[i + 1] * pair.y + pair.w;
      values[i + 2] = values[i + 2] * pair.x + pair.z;
      values[i + 3] = values[i + 3] * pair.y + pair.w;
    }
  }

  // Of the four fragments that hold `values[first]` and the seven after it.
  __device__ uint32_t fragments_at(int patch, int first) const {
    return address(patch) + swizzled(lane() % 16, 4 * first + lane() / 16 * 16);
  }

  __device__ void add_residual(float (&values)[kValues], int patch) const {
#pragma unroll
    for (int first = 0; first < kValues; first += 8) {
      uint32_t fragments[4];
      load_fragments(fragments, fragments_at(patch, first));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = widened<T>(fragments[i]);
        values[first + 2 * i] += pair.x, values[first + 2 * i + 1] += pair.y;
      }
    }
  }

  __device__ void finish_patch(float (&values)[kValues], int patch) const {
    if (epilogue_.residual_place == Residual::kBefore) add_residual(values, patch);
    epilogue_.activation.apply(values);
    if (epilogue_.post_affine) affine(values, (G::kFilters + patch % kAcross * kColumns) / 2);
    if (epilogue_.residual_place == Residual::kAfter) add_residual(values, patch);
#pragma unroll
    for (int first = 0; first < kValues; first += 8) {
      uint32_t fragments[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        fragments[i] = narrowed<T>(values[first + 2 * i], values[first + 2 * i + 1]);
      }
      store_fragments(fragments_at(patch, first), fragments);
    }
    fence_for_engines();
    __syncwarp();
    if (lane() == 0) store_box(a_.maps.y, address(patch), filter(patch), pixel(patch));
  }

  const typename G::Arguments& a_;
  const Epilogue& epilogue_;
  int warp_;
  char* memory_;
  Barrier delivered_;
  BlockPlace place_;
  int parity_ = 0, table_filter_ = -1;
  bool table_is_new_;
};

}  // namespace convpack::cuda
