// Data movement that CUDA C++ has no words for.
#pragma once

#include <cstdint>
#include <type_traits>

namespace convpack::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

enum class Fetch {
  kSectors,
  kViaL1,  // For small data that every block reads, which would otherwise queue at a few slices of
           // L2.
  kLines,  // A miss brings all 128 bytes around it to L2.
};

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800

// Here a copy has landed once it is issued, which is always a legal time for it to land.
constexpr int pipeline_stages(int) { return 2; }

template <int Bytes, Fetch = Fetch::kSectors>
__device__ __forceinline__ void copy_global_to_shared(uint32_t target, const void* source,
                                                      bool valid) {
  using Bits =
      std::conditional_t<Bytes == 16, uint4, std::conditional_t<Bytes == 8, uint2, uint32_t>>;
  const Bits bits = valid ? __ldg(static_cast<const Bits*>(source)) : Bits{};
  // Written in C++, the store could pass a load_fragments, which does not say that it reads.
  if constexpr (Bytes == 16) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(target), "r"(bits.x), "r"(bits.y),
                 "r"(bits.z), "r"(bits.w));
  } else if constexpr (Bytes == 8) {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(target), "r"(bits.x), "r"(bits.y));
  } else {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(target), "r"(bits));
  }
}

__device__ __forceinline__ void copy_start_of_vector(uint32_t target, const void* source,
                                                     int bytes) {
  copy_global_to_shared<16>(target, source, bytes == 16);
#pragma unroll 1
  for (int i = 0; i < bytes % 16 / 2; ++i) {
    asm volatile("st.shared.b16 [%0], %1;" ::"r"(target + 2 * i),
                 "h"(static_cast<const uint16_t*>(source)[i]));
  }
}

__device__ __forceinline__ void commit_copies() {}

template <int>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("" ::: "memory");
}

#else

// What Device::pipeline_stages says on the host.
constexpr int pipeline_stages(int wanted) { return wanted; }

// Starts a copy, or writes zeros without touching `source` if it is not valid.
template <int Bytes, Fetch How = Fetch::kSectors>
__device__ __forceinline__ void copy_global_to_shared(uint32_t target, const void* source,
                                                      bool valid) {
  const int bytes_to_read = valid ? Bytes : 0;
  if constexpr (Bytes < 16 || How == Fetch::kViaL1) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(target), "l"(source),
                 "r"(bytes_to_read), "n"(Bytes));
  } else if constexpr (How == Fetch::kLines) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(source), "r"(bytes_to_read));
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "r"(bytes_to_read));
  }
}

// An even count of bytes, and zeros for the rest of 16.
__device__ __forceinline__ void copy_start_of_vector(uint32_t target, const void* source,
                                                     int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes));
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;"); }

template <int GroupsLeftInFlight>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(GroupsLeftInFlight) : "memory");
}

#endif

// Four 8-row by 16-byte matrices, whose rows the warp's lanes point at, as tensor core fragments.
__device__ __forceinline__ void load_fragments(uint32_t (&fragments)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(row));
}

// The same for two, whose rows the first half of the lanes point at.
__device__ __forceinline__ void load_fragments(uint32_t (&fragments)[2], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(fragments[0]), "=r"(fragments[1])
               : "r"(row));
}

// Four, with each matrix of 16-bit elements transposed.
__device__ __forceinline__ void load_transposed_fragments(uint32_t (&fragments)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(row));
}

// Of the `index`th `Bits`. From C++, the compiler makes three times as many instructions.
template <class Bits>
__device__ __forceinline__ void load_if(bool exists, uint32_t& bits, const char* start, int index) {
#define CONVPACK_LOAD_IF(type)                                                           \
  asm volatile(                                                                          \
      "{ .reg .pred p; .reg .b64 at; setp.ne.b32 p, %1, 0; mad.wide.s32 at, %3, %4, %2;" \
      "@p ld.global." type " %0, [at]; }"                                                \
      : "+r"(bits)                                                                       \
      : "r"(int{exists}), "l"(start), "r"(index), "n"(sizeof(Bits))                      \
      : "memory")
  if constexpr (sizeof(Bits) == 4) CONVPACK_LOAD_IF("u32");
  if constexpr (sizeof(Bits) == 2) CONVPACK_LOAD_IF("u16");
  if constexpr (std::is_same_v<Bits, uint8_t>) CONVPACK_LOAD_IF("u8");
  if constexpr (std::is_same_v<Bits, int8_t>) CONVPACK_LOAD_IF("s8");
#undef CONVPACK_LOAD_IF
}

// For a tensor that nothing will read again. It then leaves L2 before the results do.
template <class T>
__device__ __forceinline__ T load_once(const T* source) {
  return __ldcs(source);
}

// L2 is coherent, so this is safe even while an earlier kernel still writes the address.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Both the address and the size are multiples of 16. Before sm_90 it does nothing, since a kernel
// cannot start early there.
__device__ __forceinline__ void prefetch_range_to_l2(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

}  // namespace convpack::cuda
