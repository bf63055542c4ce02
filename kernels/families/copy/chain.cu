// The interpreter waits for each load in turn. This starts all loads of a few items first.
#include "kernels/families/copy/chain.h"
#include "kernels/families/copy/compiled.h"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/sweep.h"
#include "kernels/problem/quantizer.h"
#include "kernels/problem/requantization.h"

namespace convpack::cuda {
namespace {

constexpr int kThreads = 128, kShortRank = 3, kLongRank = 6;

// A thread has as many bytes in flight whatever the type.
template <class T>
constexpr int kItemsOf = 4 / sizeof(T);

// A word of such elements.
template <class T>
constexpr uint32_t kOnes = kIsByte<T> ? 0x01010101 : 0x00010001;

struct ChainArguments {
  Mapping mapping;  // Its tensors are in the chain's order.
  Chain chain;
  Quantizer quantizer;  // Counts from the result's lowest value.
  Sweep sweep;
};

// Integers of either sign are unsigned here. Conversions are slow, so they go through a float's low
// bits.
template <class T, int Width>
__device__ float value_of(const Run<T, Width>& run, int index, const Format& format) {
  if constexpr (std::is_integral_v<T>) {
    const uint32_t word = reinterpret_cast<const uint32_t*>(run.element)[index * sizeof(T) / 4];
    const int sign_bit = -lowest_of(format.type);
    const uint32_t bits = __byte_perm(word ^ kOnes<T> * sign_bit, __float_as_uint(kRounder),
                                      kIsByte<T> ? 0x7640 + index % 4 : 0x7610 + index % 2 * 0x22);
    return __fmul_rn(__uint_as_float(bits) - (kRounder + (format.zero + sign_bit)), format.scale);
  } else {
    return run[index];
  }
}

template <class T, int Width>
__device__ void store(T* target, const float* values, const ChainArguments& a) {
  if constexpr (std::is_integral_v<T>) {
    const auto step = [&](int i) { return a.quantizer(values[i]); };
    const auto word_at = [&](int i) {
      if constexpr (kIsByte<T>) {
        const uint32_t upper = Requantization::shifted_in(0, step(i + 2), step(i + 3));
        return Requantization::shifted_in(upper, step(i), step(i + 1));
      } else {
        return __byte_perm(__float_as_uint(step(i) + kRounder),
                           __float_as_uint(step(i + 1) + kRounder), 0x5410);
      }
    };
    Run<uint32_t, Width * sizeof(T) / 4> words;
#pragma unroll
    for (int i = 0; i < Width; i += 4 / sizeof(T))
      words.element[i * sizeof(T) / 4] = word_at(i) ^ kOnes<T> * -a.mapping.y.format.lowest;
    words.store(reinterpret_cast<uint32_t*>(target));
  } else {
    Run<T, Width>::rounded(values).store(target);
  }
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
#pragma unroll
      for (int i = 0; i < kItems * Width; ++i) {
        const float other = value_of(runs[1][i / Width], i % Width, format);
        values[i] = link.join == Chain::Link::kAdd ? values[i] + other : values[i] * other;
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
    if (columns[i] < m.padded_columns) store<T, Width>(target, values + i * Width, a);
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

bool launch_chain(const Mapping& mapping, const Queue& queue) {
  const std::optional<Chain> chain = Chain::of(mapping.program);
  const DataType type = mapping.y.format.type;
  const Format& grid = mapping.y.format;
  const bool has_integers = is_integer(type) && grid.lowest == lowest_of(type) &&
                            grid.highest == highest_of(type) && Quantizer::suits(grid) &&
                            mapping.width == 8;
  if (!chain || (is_integer(type) && !has_integers) || !mapping.y.has_runs ||
      mapping.walk.rank > kLongRank)
    return false;
  ChainArguments a{
      mapping, *chain,
      Quantizer({type, grid.scale, grid.zero - grid.lowest, 0, grid.highest - grid.lowest})};
  for (int t = 0; t < chain->tensor_count; ++t) {
    const Strided& tensor = a.mapping.tensors[t] = mapping.tensors[chain->tensors[t]];
    const DataType own = tensor.format.type;
    const bool is_alike =
        has_integers ? is_integer(own) && size_of(own) == size_of(type) : own == type;
    if (!is_alike || !(tensor.has_runs || tensor.step == 0)) return false;
  }
  if (has_integers) {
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
