// Words of integer results.
#pragma once

#include "kernels/problem/requantization.h"

namespace convpack::cuda {

// The whole block calls it.
__device__ __forceinline__ void copy_lookup(void* target, const uint8_t* source) {
  if (threadIdx.x < Requantization::kLookupBytes / 4)
    static_cast<uint32_t*>(target)[threadIdx.x] =
        reinterpret_cast<const uint32_t*>(source)[threadIdx.x];
}

// The `index`th byte of the word, through a table in shared memory. That is aligned to its size, so
// the byte replaces the end of its address.
__device__ __forceinline__ uint32_t looked_up(uint32_t table, uint32_t word, int index) {
  const uint32_t place = __byte_perm(word, table, 0x7650 + index);
  return *static_cast<const uint8_t*>(__cvta_shared_to_generic(place));
}

// All four.
__device__ __forceinline__ uint32_t looked_up(uint32_t table, uint32_t word) {
  const auto at = [&](int index) { return looked_up(table, word, index); };
  return __byte_perm(at(0) + 256 * at(1), at(2) + 256 * at(3), 0x5410);
}

// From saturated steps to what memory holds.
template <class T, int Count>
__device__ __forceinline__ void to_stored_bytes(uint32_t (&words)[Count], bool looks_up,
                                                uint32_t table) {
  if (looks_up) {
#pragma unroll
    for (uint32_t& word : words) word = looked_up(table, word);
  } else if (std::is_signed_v<T>) {
#pragma unroll
    for (uint32_t& word : words) word ^= 0x80808080;
  }
}

template <class Short>
__device__ __forceinline__ uint32_t packed_shorts(const Requantization& grid, const float* two) {
  return __byte_perm(grid.short_bits(two[0]), grid.short_bits(two[1]), 0x5410) ^
         (std::is_signed_v<Short> ? 0x80008000 : 0);
}

}  // namespace convpack::cuda
