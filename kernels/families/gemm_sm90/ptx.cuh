// Hopper's barriers, copy engine and warpgroup products. Addresses in shared memory are 32 bits.
#pragma once

#include <cuda.h>

#include "kernels/families/support/ptx.cuh"
#include "kernels/problem/volume.h"

namespace convpack::cuda {

// A phase ends once it has had its arrivals, and all the bytes that they announced.
struct Barrier {
  __device__ Barrier operator[](int index) const { return {address + 8 * index}; }

  __device__ void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }

  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Once this thread's cp.async copies so far have landed.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // For the end of the latest phase of that parity. A new barrier counts as past a phase 1.
  __device__ void wait(int parity) const {
    asm volatile(
        "{ .reg .pred done;"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }

  uint32_t address;
};

// True in one lane of a whole warp. Unlike with a test of the lane, the compiler then knows so.
__device__ __forceinline__ bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders threads' accesses to shared memory before those of the copy engine and the tensor cores.
__device__ __forceinline__ void fence_for_engines() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int Count>
__device__ __forceinline__ void synchronize_warpgroups(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + number), "n"(128 * Count) : "memory");
}

__device__ __forceinline__ void synchronize_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ __forceinline__ void load_box(uint32_t target, const CUtensorMap& map, Barrier barrier,
                                         int channel, int row) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4}], [%2];" ::"r"(target),
      "l"(&map), "r"(barrier.address), "r"(channel), "r"(row)
      : "memory");
}

__device__ __forceinline__ void load_box(uint32_t target, const CUtensorMap& map, Barrier barrier,
                                         int channel, int tap, int filter) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(target),
      "l"(&map), "r"(barrier.address), "r"(channel), "r"(tap), "r"(filter)
      : "memory");
}

__device__ __forceinline__ void load_box(uint32_t target, const CUtensorMap& map, Barrier barrier,
                                         int channel, Pixel corner) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(target),
      "l"(&map), "r"(barrier.address), "r"(channel), "r"(corner.w), "r"(corner.h), "r"(corner.n)
      : "memory");
}

__device__ __forceinline__ void load_box(uint32_t target, const CUtensorMap& map, Barrier barrier,
                                         const int (&at)[5]) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(target),
      "l"(&map), "r"(barrier.address), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}

// It leaves L2 before anything else does.
__device__ __forceinline__ void load_box_once(uint32_t target, const CUtensorMap& map,
                                              Barrier barrier, int channel, int row) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4}], [%2], policy; }" ::"r"(target),
      "l"(&map), "r"(barrier.address), "r"(channel), "r"(row)
      : "memory");
}

// One tap of each window, from the window at `origin` on.
__device__ __forceinline__ void load_taps(uint32_t target, const CUtensorMap& map, Barrier barrier,
                                          int channel, Pixel origin, Pixel tap) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(target),
      "l"(&map), "r"(barrier.address), "r"(channel), "r"(origin.w), "r"(origin.h), "r"(origin.n),
      "h"(uint16_t(tap.w)), "h"(uint16_t(tap.h))
      : "memory");
}

__device__ __forceinline__ void load_volume_taps(uint32_t target, const CUtensorMap& map,
                                                 Barrier barrier, int channel, Voxel origin,
                                                 Voxel tap) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(target),
      "l"(&map), "r"(barrier.address), "r"(channel), "r"(origin.w), "r"(origin.h), "r"(origin.d),
      "r"(origin.n), "h"(uint16_t(tap.w)), "h"(uint16_t(tap.h)), "h"(uint16_t(tap.d))
      : "memory");
}

// From that pixel on, through a map in im2col mode.
__device__ __forceinline__ void store_pixels(const CUtensorMap& map, uint32_t source, int channel,
                                             Pixel first) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.im2col_no_offs.bulk_group [%0, {%2, %3, %4, "
      "%5}], [%1];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(source), "r"(channel), "r"(first.w), "r"(first.h), "r"(first.n)
      : "memory");
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, uint32_t source, int channel,
                                          int row) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(source), "r"(channel), "r"(row)
      : "memory");
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, uint32_t source, int channel,
                                          Pixel corner) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(source), "r"(channel), "r"(corner.w), "r"(corner.h), "r"(corner.n)
      : "memory");
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, uint32_t source,
                                          const int (&at)[5]) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(source), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}

// Until all but this thread's latest boxes have been read from shared memory.
template <int LeftInFlight = 0>
__device__ __forceinline__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(LeftInFlight) : "memory");
}

// It counts as a box for wait_for_stores.
__device__ __forceinline__ void store_nothing() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// The inverse of load_fragments.
__device__ __forceinline__ void store_fragments(uint32_t row, const uint32_t (&fragments)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(fragments[0]), "r"(fragments[1]), "r"(fragments[2]), "r"(fragments[3])
               : "memory");
}

__device__ __forceinline__ void store_transposed_fragments(uint32_t row,
                                                           const uint32_t (&fragments)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(fragments[0]), "r"(fragments[1]), "r"(fragments[2]), "r"(fragments[3])
               : "memory");
}

// The same place in another block of the cluster.
__device__ __forceinline__ uint32_t in_block(int rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ __forceinline__ void send_one(uint32_t target, float value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];" ::"r"(
          target),
      "r"(barrier), "f"(value)
      : "memory");
}

// One for each type: a cast of the sums' registers would make ptxas wait for every product.
__device__ __forceinline__ void send_four(uint32_t target, const float* values, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%2, %3, %4, %5}, [%1];" ::"r"(target),
      "r"(barrier), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
      : "memory");
}

__device__ __forceinline__ void send_four(uint32_t target, const int* values, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.s32"
      " [%0], {%2, %3, %4, %5}, [%1];" ::"r"(target),
      "r"(barrier), "r"(values[0]), "r"(values[1]), "r"(values[2]), "r"(values[3])
      : "memory");
}

// Rows of 32, 64 or 128 swizzled bytes, in groups of eight, as an operand of wgmma. Adding n moves
// it by 16 n bytes. If it is transposed, its next 64 columns lie `part_bytes` on.
__device__ __forceinline__ uint64_t operand_at(uint32_t address, uint32_t part_bytes = 16,
                                               uint32_t group_bytes = 1024, int row_bytes = 128) {
  const uint64_t swizzle = 3 - row_bytes / 64;
  return swizzle << 62 | uint64_t{group_bytes / 16} << 32 | part_bytes / 16 << 16 |
         (address & 0x3ffff) / 16;
}

// As adding does, but the compiler sees that nothing carries.
__device__ __forceinline__ uint64_t moved_operand(uint64_t operand, uint32_t units) {
  return operand >> 32 << 32 | (static_cast<uint32_t>(operand) + units);
}

// Rows of 16 bytes, one after another. The second half of a step lies `half_bytes` on.
__device__ __forceinline__ uint64_t unswizzled_operand_at(uint32_t address, uint32_t half_bytes) {
  return uint64_t{8} << 32 | half_bytes / 16 << 16 | (address & 0x3ffff) / 16;
}

__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int GroupsLeftInFlight>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(GroupsLeftInFlight) : "memory");
}

// Keeps the compiler from moving a use of the value across the waits, which it cannot see into.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

__device__ __forceinline__ void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class Sum, int Count>
__device__ __forceinline__ void pin_all(Sum (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) pin(sums[i]);
}

template <int Steps>
__device__ __forceinline__ void pin_all(uint32_t (&operands)[Steps][4]) {
#pragma unroll
  for (int i = 0; i < 4 * Steps; ++i) pin(reinterpret_cast<int&>(operands[i / 4][i % 4]));
}

// With no branch. One around a write to the sums would make the compiler wait for each product.
__device__ __forceinline__ void load_pair_if(bool exists, int& first, int& second,
                                             const int* source) {
  asm volatile(
      "{ .reg .pred exists; setp.ne.b32 exists, %3, 0; @exists ld.global.v2.b32 {%0, %1}, [%2]; "
      "}"
      : "+r"(first), "+r"(second)
      : "l"(source), "r"(int{exists}));
}

// A copy that the compiler cannot merge with those of other branches.
__device__ __forceinline__ float copy_of(float value) {
  asm volatile("mov.f32 %0, %1;" : "=f"(value) : "f"(value));
  return value;
}

__device__ __forceinline__ int copy_of(int value) {
  asm volatile("mov.s32 %0, %1;" : "=r"(value) : "r"(value));
  return value;
}

template <int Count>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace convpack::cuda
