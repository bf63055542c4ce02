#include "kernels/direct/table.h"

#include "kernels/direct/each_element.cuh"
#include "kernels/problem/convolution.h"

namespace convpack::direct {
namespace {

struct TableEntry {
  CONVPACK_PORTABLE void operator()(Voxel row, int index) const {
    const auto [group, filter] = padded.divide(index);
    const bool has_bias = bias.data != nullptr && filter < filters;
    const double value = row.n == 0   ? alpha
                         : row.n == 2 ? beta
                         : has_bias   ? bias.read<double>({}, group * filters + filter)
                                      : 0;
    store_any<double, 1>(type, table, row.n * length + index, {value});
  }

  void* table;
  DataType type;
  Array bias;
  Divisor padded;
  int filters, length;
  double alpha, beta;
};

// Most calls have neither a bias nor a factor, and would wait for a kernel only to get this.
// A table of any length starts that far before the end of the ones.
struct alignas(kVectorBytes) PlainTable {
  static constexpr int kLongest = 8192;

  constexpr PlainTable() : values{} {
    for (int i = 0; i < kLongest; ++i) values[i] = 1;
  }

  float values[2 * kLongest];
};

__device__ const PlainTable plain_table;

}  // namespace

const void* table_for(Context& context, DataType type, const Result& result, const Array& bias,
                      int groups, int filters) {
  const int length = result.y.c;
  const bool is_wide = Convolution{type}.is_wide();
  if (context.queue && !is_wide && bias.data == nullptr && result.alpha == 1 &&
      length <= PlainTable::kLongest) {
    void* values = nullptr;
    cuda::check(cudaGetSymbolAddress(&values, plain_table));
    return static_cast<const float*>(values) + PlainTable::kLongest - length;
  }
  const DataType entries = is_wide ? DataType::kFloat64 : DataType::kFloat32;
  void* table = context.take(int64_t{3} * length * size_of(entries));
  for_each_element(context, Volume{{nullptr, 3, length}},
                   TableEntry{table, entries, bias, Divisor(length / groups), filters, length,
                              result.alpha, result.beta});
  return table;
}

}  // namespace convpack::direct
