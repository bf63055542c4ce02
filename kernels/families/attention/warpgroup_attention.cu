// Attention on Hopper. Each round multiplies a block of keys, and the values of the block before.
// A multiprocessor holds several warpgroups, so that one's softmax overlaps another's products.
#include "kernels/families/attention/softmax.cuh"
#include "kernels/families/attention/tiling.cuh"
#include "kernels/families/attention/warpgroup_panels.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kWidest = 256;

// A class token makes many sequences just longer than whole blocks.
constexpr int kShortTail = 16;

// As many as the registers allow.
constexpr int most_warpgroups(int columns) { return columns == 128 ? 3 : 2; }

// A block's memory holds the queries, and then the stages.
struct Layout : QueryTiling {
  Layout(const Attention& a, const Device& device)
      : key_panels(panels_for(std::min(2 * a.depth, 1 << 12))) {
    constexpr int kResidentWarpgroups = 4;
    for (columns = 32; columns < std::min(a.columns, kWidest);) columns *= 2;
    stage_bytes = (key_panels + panels_for(2 * columns)) * kPanelBytes;
    const int key_bytes = key_panels * kPanelBytes,
              room = device.shared_bytes_per_block - PanelRing::kBarrierBytes;
    const auto suits = [&](int count) {
      return a.queries > (count - 1) * kPanelRows && count * key_bytes + 2 * stage_bytes <= room &&
             int64_t{a.stack.count} * ceil_div(a.queries, count * kPanelRows) >=
                 device.multiprocessors;
    };
    for (warpgroups = most_warpgroups(columns); warpgroups > 1 && !suits(warpgroups);) --warpgroups;
    divide(a);
    const int resident =
        std::min(kResidentWarpgroups / warpgroups, ceil_div(blocks, device.multiprocessors));
    const auto stages_in = [&](int bytes) {
      return (bytes - warpgroups * key_bytes) / stage_bytes;
    };
    stages = std::min({std::max(stages_in(room / resident - 1024), 2), stages_in(room),
                       PanelRing::kMostStages, ceil_div(a.keys, kPanelRows) + 1});
    bytes = warpgroups * key_bytes + stages * stage_bytes + PanelRing::kBarrierBytes;
  }

  int key_panels, stages, stage_bytes, bytes;
};

struct Arguments {
  CUtensorMap q, k, v;
  Attention attention;
  Layout layout;
  Sweep sweep;
};

// The copy engine has put zeros beyond the depth.
template <class T>
__device__ __forceinline__ void start_scores(float (&scores)[32], uint32_t queries, uint32_t keys,
                                             int depth) {
  if (depth <= kPanelColumns / 2) return start_by_rows<T, 2>(scores, queries, keys, false);
  start_by_rows<T, 4>(scores, queries, keys, false);
#pragma unroll 1
  for (; depth > kPanelColumns; depth -= kPanelColumns)
    start_by_rows<T, 4>(scores, queries += kPanelBytes, keys += kPanelBytes, true);
}

template <class T, int Steps, int Count>
__device__ __forceinline__ void start_results(float (&results)[Count],
                                              const uint32_t (&weights)[4][4], uint32_t values) {
  begin_products();
#pragma unroll
  for (int step = 0; step < Steps; ++step)
    start_transposed_product(T{}, results, weights[step],
                             operand_at(values, kPanelBytes) + step * kPanelWidth, true);
  commit_products();
}

template <class T, int Scores, int Count, class Softmax>
__device__ __forceinline__ void weigh(uint32_t (&weights)[4][4], float (&scores)[32],
                                      float (&results)[Count], Softmax& softmax) {
  softmax.template update<Scores>(scores, results);
#pragma unroll
  for (int step = 0; step < Scores / 8; ++step) as_operand<T>(weights[step], scores + 8 * step);
}

template <class T, int Columns, bool Adjusts>
__global__ void __launch_bounds__(128 * most_warpgroups(Columns), Columns <= 64 ? 2 : 1)
    warpgroup_attention_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kValuePanels = panels_for(2 * Columns);
  extern __shared__ __align__(1024) char panel_memory[];
  const Attention& a = arguments.attention;
  const Layout& layout = arguments.layout;
  if (threadIdx.x == 32)
    prefetch_map(arguments.q), prefetch_map(arguments.k), prefetch_map(arguments.v);

  const auto [matrix, query_tile, column_tile] = layout.place_of(arguments.sweep(blockIdx.x));
  const Stack::Position position = a.stack.at(matrix);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), first_column = column_tile * Columns;
  const int first_query = query_tile * layout.warpgroups * kPanelRows,
            own_query = first_query + 16 * warp;
  const int keys =
      Adjusts && a.is_causal ? min(a.keys, first_query + layout.warpgroups * kPanelRows) : a.keys;
  const int blocks = ceil_div(keys, kPanelRows), key_bytes = layout.key_panels * kPanelBytes;
  const uint32_t queries = shared_address(panel_memory);
  const auto load = [&](int round, uint32_t stage, Barrier filled) {
    const int key_panels = round < blocks ? layout.key_panels : 0,
              value_panels = round > 0 ? kValuePanels : 0;
    const int query_groups = round == 0 ? layout.warpgroups : 0;
    filled.arrive_expecting((key_panels * (1 + query_groups) + value_panels) * kPanelBytes);
#pragma unroll 1
    for (int i = 0; i < query_groups; ++i)
      fetch_panels(queries + i * key_bytes, arguments.q, a.q, position,
                   first_query + i * kPanelRows, 0, key_panels, filled);
    fetch_panels(stage, arguments.k, a.k, position, round * kPanelRows, 0, key_panels, filled);
    fetch_panels(stage + key_bytes, arguments.v, a.v, position, (round - 1) * kPanelRows,
                 first_column, value_panels, filled);
  };
  PanelRing ring(queries + layout.warpgroups * key_bytes, layout.stages, layout.stage_bytes);
  wait_for_previous_kernel();
  ring.fill(warp, blocks + 1, load);

  const Adjustments<T> adjustments(a, position, own_query);
  RunningSoftmax<Adjusts> softmax(a.scale);
  float results[Columns / 2] = {}, scores[32] = {};
  uint32_t weights[4][4] = {};
#pragma unroll 1
  for (int round = 0; round < blocks; ++round) {
    const int left = keys - round * kPanelRows;
    float bias[32] = {};
    if constexpr (Adjusts && Columns == 32) adjustments.load_bias(bias, keys - left);
    const uint32_t stage = ring.acquire();
    pin_all(weights), pin_all(results);
    if (round > 0) start_results<T, 4>(results, weights, stage + key_bytes);
    start_scores<T>(scores, queries + warp / 4 * key_bytes, stage, a.depth);
    wait_for_products<0>();
    pin_all(weights), pin_all(results), pin_all(scores);
    ring.release(warp, round, blocks + 1, load);
    if (own_query >= a.queries) continue;
    // With wider results, no registers are left for an early bias.
    if constexpr (Adjusts && Columns > 32) adjustments.load_bias(bias, keys - left);
    if constexpr (Adjusts) adjustments.apply(scores, bias, keys - left);
    if (left <= kShortTail) {
      hide_from<kShortTail / 2>(scores, left);
      weigh<T, kShortTail / 2>(weights, scores, results, softmax);
    } else {
      if (left < kPanelRows) hide_from(scores, left);
      weigh<T, 32>(weights, scores, results, softmax);
    }
  }
  const uint32_t values = ring.acquire() + key_bytes;
  pin_all(weights), pin_all(results);
  keys - (blocks - 1) * kPanelRows <= kShortTail ? start_results<T, 1>(results, weights, values)
                                                 : start_results<T, 4>(results, weights, values);
  wait_for_products<0>();
  pin_all(results);

  softmax.finish(results, a.turns_nan_to_zero);
  synchronize_warpgroups<1>(warp / 4);
  store_sums(results, position.row<T>(a.y, own_query) + first_column, a.y.row_stride,
             a.queries - own_query, min(Columns, a.columns - first_column),
             panel_memory + warp / 4 * key_bytes);
}

template <class T, int Columns = 32>
void launch_with(const Arguments& arguments, const Queue& queue) {
  const Layout& layout = arguments.layout;
  if constexpr (Columns < kWidest) {
    if (layout.columns > Columns) return launch_with<T, 2 * Columns>(arguments, queue);
  }
  const LaunchShape shape{dim3(layout.blocks), dim3(128 * layout.warpgroups), layout.bytes};
  needs_adjustments(arguments.attention)
      ? launch<warpgroup_attention_kernel<T, Columns, true>>(shape, queue, arguments)
      : launch<warpgroup_attention_kernel<T, Columns, false>>(shape, queue, arguments);
}

}  // namespace

bool launch_on_warpgroups(const Attention& a, const Queue& queue) {
  const Layout layout(a, queue.device);
  if (!allows_warpgroups(a.type, a.stack, a.depth, queue) || layout.stages < 1 ||
      !suits_map(a.q, a.queries) || !suits_map(a.k, a.keys) || !suits_map(a.v, a.keys))
    return false;
  const Arguments arguments{map_of_matrices(a.type, a.q, a.stack, a.queries, a.depth),
                            map_of_matrices(a.type, a.k, a.stack, a.keys, a.depth),
                            map_of_matrices(a.type, a.v, a.stack, a.keys, a.columns),
                            a,
                            layout,
                            Sweep::next(layout.blocks)};
  with_half_type(a.type, [&](auto element) { launch_with<decltype(element)>(arguments, queue); });
  return true;
}

}  // namespace convpack::cuda
