// The product of two stacks of matrices, on warps. A block takes 128 rows by 128 columns.
#include "kernels/families/attention/on_warpgroups.h"
#include "kernels/families/attention/warp_panels.cuh"
#include "kernels/families/kernels.h"
#include "kernels/families/support/launch.cuh"

namespace convpack::cuda {
namespace {

struct MultiplyArguments {
  static constexpr int kTile = 2 * kPanelRows, kMostStages = 3, kStageBytes = 4 * kPanelBytes;
  static constexpr int kStages = pipeline_stages(kMostStages);

  Multiplication multiplication;
  Divisor row_tiles, column_tiles;
  bool allows_tf32;
};

template <class T>
__global__ void __launch_bounds__(256, 2)
    multiply_kernel(const __grid_constant__ MultiplyArguments arguments) {
  using A = MultiplyArguments;
  constexpr int kSlice = kPanelWidth / sizeof(T);
  extern __shared__ __align__(1024) char panel_memory[];
  const Multiplication& m = arguments.multiplication;
  const WarpPanels<T> panels{arguments.allows_tf32};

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
#pragma unroll
  for (int stage = 0; stage < A::kStages - 1; ++stage) load(stage * kSlice);
  float sums[2][32] = {};
#pragma unroll 1
  for (int at = 0; at < m.depth; at += kSlice) {
    wait_for_copies<A::kStages - 2>();
    __syncthreads();
    load(at + (A::kStages - 1) * kSlice);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      panels.by_rows(sums[i], stage_of(at) + warp / 4 * kPanelBytes,
                     stage_of(at) + (2 + i) * kPanelBytes, ceil_div(bytes_at(at), kStepBytes));
    }
  }
  __syncthreads();

  store_product<T>(sums[0], m, position, first_row + 16 * warp, first_column,
                   panel_memory + warp / 4 * kPanelBytes);
  store_product<T>(sums[1], m, position, first_row + 16 * warp, first_column + kPanelRows,
                   panel_memory + warp / 4 * kPanelBytes);
}

template <class T>
void launch_multiply(const Multiplication& m, const Queue& queue) {
  using A = MultiplyArguments;
  const int row_tiles = ceil_div(m.rows, A::kTile), column_tiles = ceil_div(m.columns, A::kTile);
  launch<multiply_kernel<T>>({dim3(m.stack.count * row_tiles * column_tiles), dim3(256),
                              queue.device.pipeline_stages(A::kMostStages) * A::kStageBytes},
                             queue,
                             A{m, Divisor(row_tiles), Divisor(column_tiles), queue.allow_tf32});
}

}  // namespace

void run(const Multiplication& multiplication, const Queue& queue) {
  if (launch_on_warpgroups(multiplication, queue)) return;
  with_float_type(multiplication.type,
                  [&](auto element) { launch_multiply<decltype(element)>(multiplication, queue); });
}

}  // namespace convpack::cuda
