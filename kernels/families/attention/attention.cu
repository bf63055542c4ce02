// Attention on warps, for whatever the warpgroups cannot take.
#include "kernels/families/attention/on_warpgroups.h"
#include "kernels/families/attention/softmax.cuh"
#include "kernels/families/attention/tiling.cuh"
#include "kernels/families/attention/warp_panels.cuh"
#include "kernels/families/kernels.h"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kWidest = 128;

// A block's memory holds the queries, and then 64 keys and their values for each stage. Of heads
// that are too deep for that, it holds `part_bytes` at a time.
struct AttentionLayout : QueryTiling {
  AttentionLayout(const Attention& a, const Device& device) {
    const int element = size_of(a.type), room = device.shared_bytes_per_block;
    for (columns = 32; columns < std::min(a.columns, kWidest);) columns *= 2;
    const int value_bytes = panels_for(columns * element) * kPanelBytes;
    const int key_panels =
        std::clamp(panels_for(a.depth * element), 1, (room - value_bytes) / kPanelBytes / 2);
    part_bytes = key_panels * kPanelWidth, key_bytes = key_panels * kPanelBytes;
    stage_bytes = key_bytes + value_bytes;
    const bool is_whole = a.depth * element <= part_bytes;
    const int64_t pairs = int64_t{a.stack.count} * ceil_div(a.queries, 2 * kPanelRows);
    warpgroups = is_whole && a.queries > kPanelRows && pairs >= device.multiprocessors &&
                         2 * key_bytes + stage_bytes <= room
                     ? 2
                     : 1;
    stages =
        is_whole && a.keys > kPanelRows && warpgroups * key_bytes + 2 * stage_bytes <= room ? 2 : 1;
    bytes = warpgroups * key_bytes + stages * stage_bytes;
    divide(a);
  }

  int stages, part_bytes, key_bytes, stage_bytes, bytes;
};

struct AttentionArguments {
  Attention attention;
  AttentionLayout layout;
  Sweep sweep;
  bool allows_tf32;
};

template <class T, int Columns, bool Adjusts>
__global__ void __launch_bounds__(256, Columns * sizeof(T) <= (Adjusts ? 128 : 256) ? 2 : 1)
    attention_kernel(const __grid_constant__ AttentionArguments arguments) {
  extern __shared__ __align__(1024) char panel_memory[];
  const Attention& a = arguments.attention;
  const AttentionLayout& layout = arguments.layout;
  const WarpPanels<T> panels{arguments.allows_tf32};

  const auto [matrix, query_tile, column_tile] = layout.place_of(arguments.sweep(blockIdx.x));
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
    if (key + kPanelRows > keys) hide_from(scores, keys - key);
    softmax.update(scores, results);
    panels.by_columns(results, scores, stage_of(key) + layout.key_bytes);
  }
  softmax.finish(results, a.turns_nan_to_zero);
  __syncthreads();
  store_sums(results, position.row<T>(a.y, own_query) + first_column, a.y.row_stride,
             a.queries - own_query, columns, panel_memory + warp / 4 * kPanelBytes);
}

template <class T, int Columns = 32>
void launch_attention(const Attention& a, const Queue& queue) {
  const AttentionLayout layout(a, queue.device);
  if constexpr (Columns < kWidest) {
    if (layout.columns > Columns) return launch_attention<T, 2 * Columns>(a, queue);
  }
  const LaunchShape shape{dim3(layout.blocks), dim3(128 * layout.warpgroups), layout.bytes};
  const AttentionArguments arguments{a, layout, Sweep::next(layout.blocks), queue.allow_tf32};
  needs_adjustments(a) ? launch<attention_kernel<T, Columns, true>>(shape, queue, arguments)
                       : launch<attention_kernel<T, Columns, false>>(shape, queue, arguments);
}

}  // namespace

void run(const Attention& attention, const Queue& queue) {
  if (launch_on_warpgroups(attention, queue)) return;
  with_float_type(attention.type,
                  [&](auto element) { launch_attention<decltype(element)>(attention, queue); });
}

}  // namespace convpack::cuda
