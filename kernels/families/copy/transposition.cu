// A chain of one tensor, whose adjacent elements lie across the result's runs: most often on its
// way from channels-last to a model's output, or back. A thread turns a block over in its
// registers, so both sides move in runs.
#include "kernels/families/copy/compiled.h"
#include "kernels/families/support/grid_runs.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

// A thread's block has a run of x for each element of a run of y.
constexpr int kThreads = 128, kRows = 8, kColumns = 4, kRank = 6;

struct TranspositionArguments {
  Chain chain;
  Strided x, y;   // Their steps are along the columns.
  AxisWalk walk;  // A few runs of y, the runs of x, the rest of those of y, and any other axes.
  int rows, row_step, columns, padded_columns;
  Sweep sweep;
};

template <class T>
__device__ void load_block(float (&values)[kRows * kColumns], const Strided& x, int offset,
                           int columns) {
  Run<T, kRows> runs[kColumns];
#pragma unroll
  for (int i = 0; i < kColumns; ++i)
    runs[i] =
        Run<T, kRows>::load(static_cast<const T*>(x.data) + (offset + (i < columns) * i * x.step));
#pragma unroll
  for (int i = 0; i < kRows * kColumns; ++i)
    values[i] = value_of(runs[i % kColumns], i / kColumns, x.format);
}

template <class T>
__device__ void store_block(const float (&values)[kRows * kColumns],
                            const TranspositionArguments& a, int offset, int rows) {
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    Run<T, kColumns>::rounded(values + i * kColumns)
        .store_if(i < rows, static_cast<T*>(a.y.data) + (offset + i * a.row_step));
  }
}

__global__ void __launch_bounds__(kThreads, 8)
    transposition_kernel(const __grid_constant__ TranspositionArguments a) {
  const int item = a.sweep(blockIdx.x) * kThreads + threadIdx.x;
  const auto position = a.walk.at<kRank>(item);
  const int* at = position.coordinates;
  const int column = (at[0] + at[2] * a.walk.sizes[0].value()) * kColumns;
  const int columns = a.columns - column, rows = a.rows - at[1] * kRows;
  const int from = columns > 0 ? position.along(a.x.strides) : 0, to = position.along(a.y.strides);
  wait_for_previous_kernel();
  if (item >= a.walk.items || column >= a.padded_columns) return;

  float values[kRows * kColumns];
  const DataType source = a.x.format.type, result = a.y.format.type;
  source == DataType::kFloat16    ? load_block<__half>(values, a.x, from, columns)
  : source == DataType::kFloat32  ? load_block<float>(values, a.x, from, columns)
  : source == DataType::kBFloat16 ? load_block<__nv_bfloat16>(values, a.x, from, columns)
                                  : load_block<uint8_t>(values, a.x, from, columns);
#pragma unroll 1
  for (int i = 0; i < a.chain.link_count; ++i) {
    const Chain::Link& link = a.chain.links[i];
#pragma unroll
    for (float& value : values) value = value * link.scale + link.bias;
    link.activation.apply(values);
  }
  if (columns < kColumns) {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) values[i] = i % kColumns < columns ? values[i] : 0;
  }
  result == DataType::kFloat16   ? store_block<__half>(values, a, to, rows)
  : result == DataType::kFloat32 ? store_block<float>(values, a, to, rows)
                                 : store_block<__nv_bfloat16>(values, a, to, rows);
}

// The axis of the walk along which x has aligned runs. The last may end in padding.
std::optional<int> axis_of_runs(const Mapping& m, const Strided& x) {
  const int* end = x.strides + m.walk.rank;
  const auto splits_runs = [](int stride) { return stride % kRows != 0; };
  const int* found = std::find_if(x.strides, end, splits_runs);
  const bool exists = found != end && *found == 1 && std::none_of(found + 1, end, splits_runs) &&
                      !splits_runs(x.step) && is_aligned(x.data, kRows * size_of(x.format.type));
  return exists ? std::optional<int>(found - x.strides) : std::nullopt;
}

}  // namespace

bool launch_transposition(const Mapping& m, const Chain& chain, const Queue& queue) {
  // A thread takes four times the interpreter's work, so fewer would leave most of the GPU idle.
  constexpr int kLeastItems = 1 << 13, kMostTogether = 8;
  if (chain.tensor_count != 1 || m.walk.items < kLeastItems) return false;
  const Strided& x = m.tensors[chain.tensors[0]];
  const std::optional<int> across = axis_of_runs(m, x);
  if (!across || !m.y.has_runs || is_integer(m.y.format.type) ||
      (is_integer(x.format.type) && size_of(x.format.type) > 1)) {
    return false;
  }
  TranspositionArguments a{
      chain,           x, m.y, {}, m.walk.sizes[*across].value(), m.y.strides[*across], m.columns,
      m.padded_columns};
  for (Strided* tensor : {&a.x, &a.y}) std::fill_n(tensor->strides, kMaxRank + 1, 0);
  const auto append = [&](int size, int64_t x_stride, int64_t y_stride) {
    if (size > 1) a.x.strides[a.walk.rank] = x_stride, a.y.strides[a.walk.rank] = y_stride;
    a.walk.append(size);
  };
  const int runs = m.padded_columns / kColumns, together = std::min(runs, kMostTogether);
  append(together, int64_t{kColumns} * x.step, kColumns);
  append(ceil_div(a.rows, kRows), kRows, int64_t{kRows} * a.row_step);
  append(ceil_div(runs, together), int64_t{together} * kColumns * x.step, together * kColumns);
  for (int axis = 0; axis < m.walk.rank; ++axis) {
    if (axis == *across || m.column_strides[axis] != 0) continue;
    if (a.walk.rank == kRank) return false;
    append(m.walk.sizes[axis].value(), x.strides[axis], m.y.strides[axis]);
  }
  const int blocks = ceil_div(a.walk.items, kThreads);
  a.sweep = Sweep::next(blocks);
  launch<transposition_kernel>({dim3(blocks), dim3(kThreads)}, queue, a);
  return true;
}

}  // namespace convpack::cuda
