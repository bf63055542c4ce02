// The product of two stacks of matrices. A block's two warpgroups take 128 rows by 128 columns.
#pragma once

#include "kernels/families/attention/panels.cuh"
#include "kernels/families/support/launch.cuh"

namespace convpack::cuda {

struct MultiplyArguments {
  static constexpr int kTile = 2 * kPanelRows, kStages = 3, kStageBytes = 4 * kPanelBytes;

  Multiplication multiplication;
  Divisor row_tiles, column_tiles;
  bool allows_tf32;
};

template <class Panels>
__global__ void __launch_bounds__(256, 2)
    multiply_kernel(const __grid_constant__ MultiplyArguments arguments) {
  using T = typename Panels::Element;
  using A = MultiplyArguments;
  constexpr int kSlice = kPanelWidth / sizeof(T);
  extern __shared__ __align__(1024) char panel_memory[];
  const Multiplication& m = arguments.multiplication;
  const Panels panels{arguments.allows_tf32};

  const auto [rest, column_tile] = arguments.column_tiles.divide(blockIdx.x);
  const auto [matrix, row_tile] = arguments.row_tiles.divide(rest);
  const Stack::Position position = m.stack.at(matrix);
  const int first_row = row_tile * A::kTile, first_column = column_tile * A::kTile;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const T *a = position.row<const T>(m.a, first_row), *b = position.row<const T>(m.b, first_column);
  const auto stage_of = [&](int at) {
    return panel_memory + at / kSlice % A::kStages * A::kStageBytes;
  };
  const auto bytes_at = [&](int at) -> int { return min(m.depth - at, kSlice) * sizeof(T); };
  const auto load = [&](int at) {
    for (int i = 0; i < 2 && at < m.depth; ++i) {
      const int64_t skipped = i * kPanelRows;
      load_panels(stage_of(at) + i * kPanelBytes, a + skipped * m.a.row_stride + at, m.a.row_stride,
                  m.rows - first_row - skipped, bytes_at(at));
      load_panels(stage_of(at) + (2 + i) * kPanelBytes, b + skipped * m.b.row_stride + at,
                  m.b.row_stride, m.columns - first_column - skipped, bytes_at(at));
    }
    commit_copies();
  };

  wait_for_previous_kernel();
  load(0), load(kSlice);
  float sums[2][32] = {};
#pragma unroll 1
  for (int at = 0; at < m.depth; at += kSlice) {
    wait_for_copies<1>();
    Panels::publish();
    __syncthreads();
    load(at + 2 * kSlice);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      panels.by_rows(sums[i], stage_of(at) + warp / 4 * kPanelBytes,
                     stage_of(at) + (2 + i) * kPanelBytes, ceil_div(bytes_at(at), kStepBytes));
    }
  }
  __syncthreads();

  const auto store = [&](auto element) {
    const int row = first_row + 16 * warp;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = first_column + i * kPanelRows;
      store_sums(sums[i], position.row<decltype(element)>(m.y, row) + column, m.y.row_stride,
                 m.rows - row, m.columns - column, panel_memory);
    }
  };
  sizeof(T) == 4 || m.y_type == DataType::kFloat32 ? store(float{}) : store(T{});
}

template <class Panels>
void launch_multiply(const Multiplication& m, const Queue& queue) {
  using A = MultiplyArguments;
  const int row_tiles = ceil_div(m.rows, A::kTile), column_tiles = ceil_div(m.columns, A::kTile);
  launch<multiply_kernel<Panels>>(
      {dim3(m.stack.count * row_tiles * column_tiles), dim3(256), A::kStages * A::kStageBytes},
      queue, A{m, Divisor(row_tiles), Divisor(column_tiles), queue.allow_tf32});
}

}  // namespace convpack::cuda
