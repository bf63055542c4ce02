// The product of two stacks of matrices. A block's two warpgroups take 128 rows by 128 columns.
#include "kernels/families/attention/warpgroup_panels.cuh"

namespace convpack::cuda {
namespace {

constexpr int kTile = 2 * kPanelRows, kStages = 3, kStageBytes = 4 * kPanelBytes;

// A row beyond the matrix costs the copy engine as much as any. Only those up to a multiple of 8
// are needed, for the zeros that end y's rows.
CONVPACK_PORTABLE int box_rows(int rows) { return rows < kTile ? round_up(rows, 8) : kTile; }

struct Arguments {
  CUtensorMap a, b;
  Multiplication multiplication;
  Divisor row_tiles, column_tiles;
  int rounds, stages;
};

template <class T>
__global__ void __launch_bounds__(256, 2)
    warpgroup_multiply_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char panel_memory[];
  const Multiplication& m = arguments.multiplication;
  const auto [rest, column_tile] = arguments.column_tiles.divide(blockIdx.x);
  const auto [matrix, row_tile] = arguments.row_tiles.divide(rest);
  const Stack::Position position = m.stack.at(matrix);
  const int first_row = row_tile * kTile, first_column = column_tile * kTile;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const auto load = [&](int round, uint32_t stage, Barrier filled) {
    filled.arrive_expecting((box_rows(m.rows) + box_rows(m.columns)) * kPanelWidth);
    fetch_panels(stage, arguments.a, m.a, position, first_row, round * kPanelColumns, 1, filled);
    fetch_panels(stage + 2 * kPanelBytes, arguments.b, m.b, position, first_column,
                 round * kPanelColumns, 1, filled);
  };
  PanelRing ring(shared_address(panel_memory), arguments.stages, kStageBytes);
  wait_for_previous_kernel();
  ring.fill(warp, arguments.rounds, load);

  float sums[kTile / 2] = {};
#pragma unroll 1
  for (int round = 0; round < arguments.rounds; ++round) {
    const uint32_t stage = ring.acquire();
    start_by_rows<T, 4>(sums, stage + warp / 4 * kPanelBytes, stage + 2 * kPanelBytes, true);
    wait_for_products<0>();
    ring.release(warp, round, arguments.rounds, load);
  }
  pin_all(sums);
  __syncthreads();
  store_product<T>(sums, m, position, first_row + 16 * warp, first_column,
                   panel_memory + warp / 4 * kPanelBytes);
}

}  // namespace

bool launch_on_warpgroups(const Multiplication& m, const Queue& queue) {
  if (!allows_warpgroups(m.type, m.stack, m.depth, queue) || !suits_map(m.a, m.rows) ||
      !suits_map(m.b, m.columns))
    return false;
  const int row_tiles = ceil_div(m.rows, kTile), column_tiles = ceil_div(m.columns, kTile);
  const int rounds = ceil_div(m.depth, kPanelColumns), stages = std::min(rounds, kStages);
  const LaunchShape shape{dim3(m.stack.count * row_tiles * column_tiles), dim3(256),
                          stages * kStageBytes + PanelRing::kBarrierBytes};
  const Arguments arguments{
      map_of_matrices(m.type, m.a, m.stack, m.rows, m.depth, box_rows(m.rows)),
      map_of_matrices(m.type, m.b, m.stack, m.columns, m.depth, box_rows(m.columns)),
      m,
      Divisor(row_tiles),
      Divisor(column_tiles),
      rounds,
      stages};
  with_half_type(m.type, [&](auto element) {
    launch<warpgroup_multiply_kernel<decltype(element)>>(shape, queue, arguments);
  });
  return true;
}

}  // namespace convpack::cuda
