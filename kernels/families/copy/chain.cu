// The interpreter waits for each load in turn. This starts all loads of two items first.
#include "kernels/families/copy/chain.h"
#include "kernels/families/copy/compiled.h"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kThreads = 128, kItems = 2, kShortRank = 3, kLongRank = 6;

struct ChainArguments {
  Mapping mapping;  // Its tensors are in the chain's order.
  Chain chain;
  Sweep sweep;
};

template <class T, int Width, int Rank>
__global__ void __launch_bounds__(kThreads, 6)
    chain_kernel(const __grid_constant__ ChainArguments a) {
  const Mapping& m = a.mapping;
  int offsets[kItems][1 + Chain::kMostTensors], columns[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int item = (a.sweep(blockIdx.x) * kItems + i) * kThreads + threadIdx.x;
    const auto position = m.walk.at<Rank>(item);
    columns[i] = item < m.walk.items ? position.along(m.column_strides) : m.padded_columns;
    offsets[i][Chain::kMostTensors] = position.along(m.y.strides);
#pragma unroll
    for (int t = 0; t < Chain::kMostTensors; ++t)
      offsets[i][t] = position.along(m.tensors[t].strides);
  }
  wait_for_previous_kernel();

  Run<T, Width> runs[Chain::kMostTensors][kItems];
#pragma unroll
  for (int t = 0; t < Chain::kMostTensors; ++t) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const T* source = static_cast<const T*>(m.tensors[t].data) + offsets[i][t];
      const bool exists = t < a.chain.tensor_count && columns[i] < m.columns;
      runs[t][i] = Run<T, Width>::load_or_zero(source, exists && m.tensors[t].has_runs);
      if (exists && !m.tensors[t].has_runs) runs[t][i] = Run<T, Width>::filled(*source);
    }
  }
  float values[kItems * Width];
#pragma unroll
  for (int i = 0; i < kItems * Width; ++i) values[i] = runs[0][i / Width][i % Width];
#pragma unroll 1
  for (int at = 0; at < a.chain.link_count; ++at) {
    const Chain::Link& link = a.chain.links[at];
#pragma unroll
    for (float& value : values) value = value * link.scale + link.bias;
    if (link.join != Chain::Link::kNone) {
#pragma unroll
      for (int i = 0; i < kItems * Width; ++i) {
        const float other = runs[1][i / Width][i % Width];
        values[i] = link.join == Chain::Link::kAdd ? values[i] + other : values[i] * other;
      }
#pragma unroll
      for (int i = 0; i < kItems; ++i) runs[1][i] = runs[2][i];
    }
    link.activation.apply(values);
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (columns[i] + Width > m.columns) {
#pragma unroll
      for (int j = 0; j < Width; ++j) {
        if (columns[i] + j >= m.columns) values[i * Width + j] = 0;
      }
    }
    T* target = static_cast<T*>(m.y.data) + offsets[i][Chain::kMostTensors];
    if (columns[i] < m.padded_columns) Run<T, Width>::rounded(values + i * Width).store(target);
  }
}

template <class T, int Width>
void launch_with(const ChainArguments& a, const LaunchShape& shape, const Queue& queue) {
  a.mapping.walk.rank <= kShortRank ? launch<chain_kernel<T, Width, kShortRank>>(shape, queue, a)
                                    : launch<chain_kernel<T, Width, kLongRank>>(shape, queue, a);
}

}  // namespace

bool launch_chain(const Mapping& mapping, const Queue& queue) {
  const std::optional<Chain> chain = Chain::of(mapping.program);
  const DataType type = mapping.y.format.type;
  if (!chain || !is_half(type) || !mapping.y.has_runs || mapping.walk.rank > kLongRank)
    return false;
  ChainArguments a{mapping, *chain};
  for (int t = 0; t < chain->tensor_count; ++t) {
    const Strided& tensor = a.mapping.tensors[t] = mapping.tensors[chain->tensors[t]];
    if (tensor.format.type != type || !(tensor.has_runs || tensor.step == 0)) return false;
  }
  const LaunchShape shape{dim3(ceil_div(mapping.walk.items, kItems * kThreads)), dim3(kThreads)};
  a.sweep = Sweep::next(shape.blocks.x);
  with_half_type(type, [&](auto element) {
    using T = decltype(element);
    mapping.width == 8 ? launch_with<T, 8>(a, shape, queue) : launch_with<T, 4>(a, shape, queue);
  });
  return true;
}

}  // namespace convpack::cuda
