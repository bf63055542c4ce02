// Attention that never writes its scores. A warp keeps its queries' results in registers, and
// rescales them whenever a new block of keys raises a row's largest score.
#pragma once

#include "kernels/families/attention/panels.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/sweep.h"
#include "kernels/problem/image.h"

namespace convpack::cuda {

struct AttentionArguments {
  Attention attention;
  AttentionLayout layout;
  Sweep sweep;
  bool allows_tf32;
};

// Of one lane's two rows. Unless it `Adjusts`, scores come without their scale, which is positive.
template <bool Adjusts>
class RunningSoftmax {
 public:
  __device__ explicit RunningSoftmax(float scale) : factor_(Adjusts ? 1.f : scale * kLog2E) {}

  // Turns scores into weights, and rescales `results` to suit them.
  template <int Count>
  __device__ void update(float (&scores)[32], float (&results)[Count]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto own = [row](int i) { return i / 2 * 4 + 2 * row + i % 2; };
      float top = scores[own(0)];
#pragma unroll
      for (int i = 1; i < 16; ++i) top = fmaxf(top, scores[own(i)]);
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      top = fmaxf(top * factor_, tops_[row]);
      const float base = top == -INFINITY ? 0 : top;  // So far, the row is wholly masked.
      const float correction = power(tops_[row] - base);
      float total = totals_[row] * correction;
#pragma unroll
      for (int i = 0; i < 16; ++i) total += scores[own(i)] = power(scores[own(i)] * factor_ - base);
#pragma unroll
      for (int i = 0; i < Count / 2; ++i) results[own(i)] *= correction;
      tops_[row] = top, totals_[row] = total;
    }
  }

  template <int Count>
  __device__ void finish(float (&results)[Count], bool turns_nan_to_zero) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float total = totals_[row] + __shfl_xor_sync(~0u, totals_[row], 1);
      total += __shfl_xor_sync(~0u, total, 2);
      const float share = __fdividef(1, total);
      const bool is_zero = turns_nan_to_zero && !(total > 0);
#pragma unroll
      for (int i = 0; i < Count / 2; ++i) {
        float& result = results[i / 2 * 4 + 2 * row + i % 2];
        result = is_zero ? 0 : result * share;
      }
    }
  }

 private:
  static constexpr float kLog2E = 1.44269504f;

  // A mask may add the lowest float, which leaves no room for a factor before the difference.
  static __device__ float power(float difference) {
    if (Adjusts) difference *= kLog2E;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(difference));
    return difference;
  }

  float factor_;
  float tops_[2] = {-INFINITY, -INFINITY}, totals_[2] = {};
};

// The bias, the mask and causality, for one lane's scores.
template <class T>
class Adjustments {
 public:
  __device__ Adjustments(const Attention& a, Stack::Position position, int first_query)
      : a_(a), position_(position), query_(first_query + threadIdx.x % 32 / 4) {}

  __device__ void load_bias(float (&bias)[32], int first_key) const {
    if (a_.bias.data == nullptr) return;
    if (sizeof(T) == 4 || a_.bias_type == DataType::kFloat32) {
      load_pairs<float>(bias, first_key);
    } else {
      load_pairs<T>(bias, first_key);
    }
  }

  __device__ void apply(float (&scores)[32], const float (&bias)[32], int first_key) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i] = scores[i] * a_.scale + bias[i];
    if (a_.mask.data != nullptr) {
      const uint8_t* rows[] = {row<uint8_t>(a_.mask, 0), row<uint8_t>(a_.mask, 1)};
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int key = min(first_key + column_of(i), a_.keys - 1);
        if (!rows[i / 2 % 2][key * a_.mask.column_stride]) scores[i] = a_.fill;
      }
    }
    if (a_.is_causal && first_key + kPanelRows > query_) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (first_key + column_of(i) > query_ + i / 2 % 2 * 8) scores[i] = -INFINITY;
      }
    }
  }

  static __device__ int column_of(int i) { return i / 4 * 8 + i % 2 + threadIdx.x % 4 * 2; }

 private:
  template <class Element>
  __device__ const Element* row(const Matrices& matrices, int half) const {
    return position_.row<const Element>(matrices, min(query_ + 8 * half, a_.queries - 1));
  }

  template <class Element>
  __device__ void load_pairs(float (&bias)[32], int first_key) const {
    const Element* rows[] = {row<Element>(a_.bias, 0), row<Element>(a_.bias, 1)};
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      const int key = min(first_key + column_of(i), (a_.keys - 1) & ~1);
      const auto pair = Run<Element, 2>::load(rows[i / 2 % 2] + key);
      bias[i] = pair[0], bias[i + 1] = pair[1];
    }
  }

  const Attention& a_;
  Stack::Position position_;
  int query_;
};

template <class Panels, int Columns, bool Adjusts>
__global__ void __launch_bounds__(
    256, Columns * sizeof(typename Panels::Element) <= (Adjusts ? 128 : 256) ? 2 : 1)
    attention_kernel(const __grid_constant__ AttentionArguments arguments) {
  using T = typename Panels::Element;
  extern __shared__ __align__(1024) char panel_memory[];
  const Attention& a = arguments.attention;
  const AttentionLayout& layout = arguments.layout;
  const Panels panels{arguments.allows_tf32};

  // Blocks that run together share their keys, which then come from L2.
  const auto [rest, query_tile] = layout.query_tiles.divide(arguments.sweep(blockIdx.x));
  const auto [matrix, column_tile] = layout.column_tiles.divide(rest);
  const Stack::Position position = a.stack.at(matrix);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), first_column = column_tile * Columns;
  const int first_query = query_tile * layout.warpgroups * kPanelRows,
            own_query = first_query + 16 * warp;
  const int keys = a.is_causal ? min(a.keys, first_query + layout.warpgroups * kPanelRows) : a.keys;
  const int depth_bytes = a.depth * sizeof(T), columns = min(Columns, a.columns - first_column);
  const T *k = position.row<const T>(a.k, 0), *v = position.row<const T>(a.v, 0) + first_column;
  const char* stages = panel_memory + layout.warpgroups * layout.key_bytes;
  const auto stage_of = [&](int key) {
    return stages + (key / kPanelRows & (layout.stages - 1)) * layout.stage_bytes;
  };
  const auto bytes_from = [&](int byte) { return min(depth_bytes - byte, layout.part_bytes); };
  const auto load_queries = [&](int byte) {
    for (int i = 0; i < layout.warpgroups; ++i) {
      const int query = first_query + i * kPanelRows;
      load_panels(panel_memory + i * layout.key_bytes,
                  position.row<const T>(a.q, query) + byte / sizeof(T), a.q.row_stride,
                  a.queries - query, bytes_from(byte));
    }
  };
  const auto load_keys = [&](int key, int byte = 0) {
    if (key >= keys) return;
    load_panels(stage_of(key), k + int64_t{key} * a.k.row_stride + byte / sizeof(T), a.k.row_stride,
                keys - key, bytes_from(byte));
  };
  const auto load_values = [&](int key) {
    if (key >= keys) return;
    load_panels(stage_of(key) + layout.key_bytes, v + int64_t{key} * a.v.row_stride, a.v.row_stride,
                keys - key, columns * sizeof(T));
  };
  const auto await_loads = [] {
    commit_copies(), wait_for_copies<0>();
    Panels::publish();
    __syncthreads();
  };

  wait_for_previous_kernel();
  load_queries(0), load_keys(0), load_values(0);

  // With one stage, keys and values take turns: each is loaded while the other is multiplied.
  const bool takes_turns = layout.stages == 1 && keys > kPanelRows;
  const Adjustments<T> adjustments(a, position, own_query);
  RunningSoftmax<Adjusts> softmax(a.scale);
  float results[Columns / 2] = {};
#pragma unroll 1
  for (int key = 0; key < keys; key += kPanelRows) {
    float scores[32] = {}, bias[32] = {};
    if constexpr (Adjusts) adjustments.load_bias(bias, key);
    await_loads();
    if (!takes_turns) load_keys(key + kPanelRows);
    if (!takes_turns || key > 0) load_values(takes_turns ? key : key + kPanelRows);
#pragma unroll 1
    for (int byte = 0;;) {
      panels.by_rows(scores, panel_memory + warp / 4 * layout.key_bytes, stage_of(key),
                     ceil_div(bytes_from(byte), kStepBytes));
      if ((byte += layout.part_bytes) >= depth_bytes) break;
      __syncthreads();
      load_queries(byte), load_keys(key, byte), await_loads();
    }
    if (takes_turns) {
      await_loads(), load_keys(key + kPanelRows);
      if (depth_bytes > layout.part_bytes && key + kPanelRows < keys) load_queries(0);
    }
    if constexpr (Adjusts) adjustments.apply(scores, bias, key);
    if (key + kPanelRows > keys) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (adjustments.column_of(i) >= keys - key) scores[i] = -INFINITY;
      }
    }
    softmax.update(scores, results);
    panels.by_columns(results, scores, stage_of(key) + layout.key_bytes);
  }
  softmax.finish(results, a.turns_nan_to_zero);
  __syncthreads();
  store_sums(results, position.row<T>(a.y, own_query) + first_column, a.y.row_stride,
             a.queries - own_query, columns, panel_memory);
}

template <class Panels, int Widest, int Columns = 32>
void launch_attention(const Attention& a, const Queue& queue) {
  const AttentionLayout layout(a, Widest, queue.device);
  if constexpr (Columns < Widest) {
    if (layout.columns > Columns) return launch_attention<Panels, Widest, 2 * Columns>(a, queue);
  }
  const LaunchShape shape{dim3(layout.blocks), dim3(128 * layout.warpgroups), layout.bytes};
  const AttentionArguments arguments{a, layout, Sweep::next(layout.blocks), queue.allow_tf32};
  const bool adjusts = a.bias.data || a.mask.data || a.is_causal || !(a.scale > 0);
  adjusts ? launch<attention_kernel<Panels, Columns, true>>(shape, queue, arguments)
          : launch<attention_kernel<Panels, Columns, false>>(shape, queue, arguments);
}

}  // namespace convpack::cuda
