// Any program on one tensor of bytes that gives bytes, such as a change of grid, is a table.
#include <numeric>

#include "kernels/families/copy/compiled.h"
#include "kernels/families/support/integers.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/ptx.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kThreads = 256, kItems = 4, kWidth = 8, kRank = 3, kByteValues = 256;

struct TableArguments {
  Mapping mapping;
  Sweep sweep;
  alignas(kWidth) uint8_t table[kByteValues];
};

void fill_table(TableArguments& a) {
  alignas(kWidth) uint8_t every[kByteValues];
  std::iota(std::begin(every), std::end(every), 0);
  Mapping own = a.mapping;
  own.walk = {};
  own.walk.append(kByteValues / kWidth);
  own.columns = own.padded_columns = kByteValues;
  own.y.data = a.table, own.tensors[0].data = every;
  own.column_strides[0] = own.y.strides[0] = own.tensors[0].strides[0] = kWidth;
  for (int item = 0; item < own.walk.items; ++item) own.compute<kWidth, 1>(item);
}

__global__ void __launch_bounds__(kThreads) table_kernel(const __grid_constant__ TableArguments a) {
  __shared__ __align__(kByteValues) uint8_t table[kByteValues];
  const Mapping& m = a.mapping;
  copy_lookup(table, a.table);
  using Words = Run<uint32_t, kWidth / 4>;
  Words words[kItems];
  int targets[kItems];
  bool exists[kItems];
  wait_for_previous_kernel();
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int item = (a.sweep(blockIdx.x) * kItems + i) * kThreads + threadIdx.x;
    const auto position = m.walk.at<kRank>(item);
    const char* source =
        static_cast<const char*>(m.tensors[0].data) + position.along(m.tensors[0].strides);
    exists[i] = item < m.walk.items && position.along(m.column_strides) < m.columns;
    targets[i] = position.along(m.y.strides);
    words[i] = Words::load_or_zero(reinterpret_cast<const uint32_t*>(source), exists[i]);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
#pragma unroll
    for (uint32_t& word : words[i].element) word = looked_up(shared_address(table), word);
    words[i].store_if(exists[i],
                      reinterpret_cast<uint32_t*>(static_cast<char*>(m.y.data) + targets[i]));
  }
}

}  // namespace

bool launch_byte_table(const Mapping& mapping, const Queue& queue) {
  // With fewer, the host would take longer to fill the table than the GPU gains.
  constexpr int kLeastItems = 1 << 16;
  const auto suits = [](const Strided& tensor) {
    return tensor.has_runs && size_of(tensor.format.type) == 1;
  };
  if (mapping.walk.items < kLeastItems || mapping.walk.rank > kRank || mapping.width != kWidth ||
      mapping.columns != mapping.padded_columns || mapping.columns % kWidth != 0 ||
      !suits(mapping.y) || !suits(mapping.tensors[0]) || mapping.tensors[1].data != nullptr) {
    return false;
  }
  const int blocks = ceil_div(mapping.walk.items, kItems * kThreads);
  TableArguments a{mapping, Sweep::next(blocks)};
  fill_table(a);
  launch<table_kernel>({dim3(blocks), dim3(kThreads)}, queue, a);
  return true;
}

}  // namespace convpack::cuda
