// An index outside the table reads zeros, and has no gradient. The gradient sorts the indices, so
// that each row adds its terms in the order of their positions.
#include <algorithm>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/direct/calls.h"
#include "kernels/direct/each_element.cuh"

namespace convpack::direct {
namespace {

struct LookedUp {
  CONVPACK_PORTABLE void operator()(Voxel position, int column) const {
    const int64_t row = indices[position.n];
    y.store_one(position, column,
                row >= 0 && row < table.n ? table.read<double>({int(row)}, column) : 0);
  }

  Array table;
  Indices indices;
  Result y;
};

// A key has its row in the upper half, and its position in the lower.
struct Keys {
  CONVPACK_PORTABLE void operator()(Voxel position, int) const {
    const int64_t row = indices[position.n];
    keys[position.n] = uint64_t(row >= 0 && row < rows ? row : rows) << 32 | position.n;
  }

  Indices indices;
  int rows;
  uint64_t* keys;
};

struct RowGradient {
  CONVPACK_PORTABLE void operator()(Voxel row, int column) const {
    int first = 0;
    for (int end = dy.n; first < end;) {
      const int middle = first + (end - first) / 2;
      int(keys[middle] >> 32) < row.n ? first = middle + 1 : end = middle;
    }
    double sum = 0;
    for (; first < dy.n && int(keys[first] >> 32) == row.n; ++first)
      sum += dy.read<double>({int(keys[first])}, column);
    table.store_one(row, column, sum);
  }

  Array dy;
  const uint64_t* keys;
  Result table;
};

// The sort is stable, so the positions' bits need no passes.
const uint64_t* sorted(Context& context, uint64_t* keys, int count, int rows) {
  if (context.queue == nullptr || count == 0) return std::sort(keys, keys + count), keys;
  auto* result = static_cast<uint64_t*>(context.take(sizeof(uint64_t) * count));
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    cuda::check(cub::DeviceRadixSort::SortKeys(scratch, bytes, keys, result, count, 32,
                                               64 - __builtin_clz(rows), context.queue->stream));
  };
  sort(nullptr);
  sort(context.take(bytes));
  return result;
}

}  // namespace

void look_up(Context& context, const Array& table, Indices indices, const Result& y) {
  for_each_element(context, y.y, LookedUp{table, indices, y});
}

void lookup_gradient(Context& context, const Array& dy, Indices indices, const Result& table) {
  auto* keys = static_cast<uint64_t*>(context.take(sizeof(uint64_t) * dy.n));
  for_each_element(context, Volume{{nullptr, dy.n}}, Keys{indices, table.y.n, keys});
  for_each_element(context, table.y,
                   RowGradient{dy, sorted(context, keys, dy.n, table.y.n), table});
}

}  // namespace convpack::direct
