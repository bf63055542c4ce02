// The interpreter waits for each load in turn. This starts all loads of a few items first.
#include "kernels/families/copy/compiled.h"
#include "kernels/families/support/grid_runs.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kThreads = 128, kShortRank = 3, kLongRank = 6;

// A thread has as many bytes in flight whatever the type.
template <class T>
constexpr int kItemsOf = 4 / sizeof(T);

struct ChainArguments {
  Mapping mapping;  // Its tensors are in the chain's order.
  Chain chain;
  RunWriter writer;
  Sweep sweep;
};

// An exact division is slow for a zero. The other errs by two units in the last of 24 bits.
template <class T>
__device__ __forceinline__ float quotient(float x, float y) {
  if constexpr (sizeof(T) == 4) return x / y;
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

template <class T, int Width, int Rank>
__global__ void __launch_bounds__(kThreads, kIsByte<T> ? 5 : 6)
    chain_kernel(const __grid_constant__ ChainArguments a) {
  constexpr int kItems = kItemsOf<T>;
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
  for (int i = 0; i < kItems * Width; ++i)
    values[i] = value_of(runs[0][i / Width], i % Width, m.tensors[0].format);
#pragma unroll 1
  for (int at = 0, next = 1; at < a.chain.link_count; ++at) {
    const Chain::Link& link = a.chain.links[at];
#pragma unroll
    for (float& value : values) value = value * link.scale + link.bias;
    if (link.join != Chain::Link::kNone) {
      const Format& format = m.tensors[next++].format;
      const auto join = [&](auto combine) {
#pragma unroll
        for (int i = 0; i < kItems * Width; ++i)
          values[i] = combine(values[i], value_of(runs[1][i / Width], i % Width, format));
      };
      const float sign = link.join == Chain::Link::kSubtract ? -1 : 1;
      if (!std::is_integral_v<T> && link.join == Chain::Link::kDivide) {
        join([](float x, float y) { return quotient<T>(x, y); });
      } else {
        join([&](float x, float y) {
          return link.join == Chain::Link::kMultiply ? x * y : x + sign * y;
        });
      }
#pragma unroll
      for (int i = 0; i < kItems; ++i) runs[1][i] = runs[2][i];
    }
    link.activation.apply<T>(values);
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
    if (columns[i] < m.padded_columns) a.writer.store<Width>(target, values + i * Width);
  }
}

template <class T, int Width>
void launch_with(ChainArguments& a, const Queue& queue) {
  const LaunchShape shape{dim3(ceil_div(a.mapping.walk.items, kItemsOf<T> * kThreads)),
                          dim3(kThreads)};
  a.sweep = Sweep::next(shape.blocks.x);
  a.mapping.walk.rank <= kShortRank ? launch<chain_kernel<T, Width, kShortRank>>(shape, queue, a)
                                    : launch<chain_kernel<T, Width, kLongRank>>(shape, queue, a);
}

}  // namespace

bool launch_chain(const Mapping& mapping, const Chain& chain, const Queue& queue) {
  const DataType type = mapping.y.format.type;
  if (!RunWriter::suits(mapping.y.format) || (is_integer(type) && mapping.width != 8) ||
      !mapping.y.has_runs || mapping.walk.rank > kLongRank)
    return false;
  ChainArguments a{mapping, chain, RunWriter(mapping.y.format)};
  for (int t = 0; t < chain.tensor_count; ++t) {
    const Strided& tensor = a.mapping.tensors[t] = mapping.tensors[chain.tensors[t]];
    if (!are_alike(tensor.format.type, type) || !(tensor.has_runs || tensor.step == 0))
      return false;
  }
  if (is_integer(type)) {
    // Their kernels have no registers to spare for it.
    const auto divides = [](const Chain::Link& link) { return link.join == Chain::Link::kDivide; };
    if (std::any_of(chain.links, std::end(chain.links), divides)) return false;
    size_of(type) == 1 ? launch_with<uint8_t, 8>(a, queue) : launch_with<uint16_t, 8>(a, queue);
  } else {
    with_float_type(type, [&](auto element) {
      using T = decltype(element);
      mapping.width == 8 ? launch_with<T, 8>(a, queue) : launch_with<T, 4>(a, queue);
    });
  }
  return true;
}

}  // namespace convpack::cuda
