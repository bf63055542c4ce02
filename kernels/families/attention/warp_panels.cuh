// Panels by cp.async and mma.sync, for any GPU, any float type and any strides.
#pragma once

#include "kernels/families/attention/panels.cuh"
#include "kernels/families/support/tensor_core.cuh"

namespace convpack::cuda {

// The whole block starts to copy 64 rows, of which `rows` exist. Zeros stand for the others, and
// follow each row's `bytes` up to a whole step.
template <class T>
__device__ __forceinline__ void load_panels(const char* target, const T* first, int row_stride,
                                            int rows, int bytes) {
  const int own_row = threadIdx.x / 8, step = blockDim.x / 8;
#pragma unroll 1
  for (int byte = threadIdx.x % 8 * 16; byte < round_up(bytes, kStepBytes); byte += kPanelWidth) {
    const int size = min(max(bytes - byte, 0), 16);
    const uint32_t place = shared_address(target) + panel_place(own_row, byte);
    const T* source = first + int64_t{own_row} * row_stride + byte / sizeof(T);
#pragma unroll
    for (int i = 0; i < kPanelRows / 16; ++i, source += int64_t{step} * row_stride) {
      if (i >= 2 && i * step >= kPanelRows) break;
      copy_start_of_vector(place + i * step * kPanelWidth, source,
                           own_row + i * step < rows ? size : 0);
    }
  }
}

template <class T>
struct WarpPanels {
  // Adds the products of the rows of `a` with those of `b`.
  __device__ void by_rows(float (&sums)[32], const char* a, const char* b, int steps) const {
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane % 16;
#pragma unroll 2
    for (int byte = 0; byte < steps * kStepBytes; byte += kStepBytes) {
      uint32_t left[4], right[4];
      load_fragments(left, shared_address(a) + panel_place(row, byte + lane / 16 * 16));
#pragma unroll
      for (int tile = 0; tile < 8; tile += 2) {
        load_fragments(right, shared_address(b) + panel_place(8 * tile + lane / 16 * 8 + lane % 8,
                                                              byte + lane / 8 % 2 * 16));
        multiply(sums + 4 * tile, left, right);
      }
    }
  }

  // Adds the product of `a`, whose 64 columns are in registers, and `b`.
  template <int Count>
  __device__ void by_columns(float (&sums)[Count], const float (&a)[32], const char* b) const {
    constexpr int kStepRows = kStepBytes / sizeof(T);
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int row = 0; row < kPanelRows; row += kStepRows) {
      uint32_t left[4], right[4];
      if constexpr (sizeof(T) == 2) {
        as_operand<T>(left, a + row / 2);
      } else {
        // A lane has two adjacent columns, so the rows of b are taken in that order too.
#pragma unroll
        for (int i = 0; i < 4; ++i) left[i] = __float_as_uint(a[row / 2 + i / 2 + i % 2 * 2]);
      }
#pragma unroll
      for (int tile = 0; tile < Count / 4; tile += 2) {
        if constexpr (sizeof(T) == 2) {
          load_transposed_fragments(
              right, shared_address(b) + panel_place(row + lane % 16, 16 * (tile + lane / 16)));
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            right[i] = *reinterpret_cast<const uint32_t*>(
                b + panel_place(row + lane % 4 * 2 + i % 2, 4 * (8 * (tile + i / 2) + lane / 4)));
          }
        }
        multiply(sums + 4 * tile, left, right);
      }
    }
  }

  bool allows_tf32;

 private:
  static __device__ void add(float* sums, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    multiply_add<T>(reinterpret_cast<float (&)[4]>(sums[0]), a, b[0], b[1]);
    multiply_add<T>(reinterpret_cast<float (&)[4]>(sums[4]), a, b[2], b[3]);
  }

  __device__ void multiply(float* sums, const uint32_t (&a)[4], const uint32_t (&b)[4]) const {
    uint32_t high_a[] = {a[0], a[1], a[2], a[3]}, high_b[] = {b[0], b[1], b[2], b[3]};
    round_operands<T>(high_a), round_operands<T>(high_b);
    sizeof(T) == 2 || allows_tf32 ? add(sums, high_a, high_b)
                                  : add_exactly(sums, a, b, high_a, high_b);
  }

  // What rounding to TF32 leaves of each operand takes two more products.
  static __device__ void add_exactly(float* sums, const uint32_t (&a)[4], const uint32_t (&b)[4],
                                     const uint32_t (&high_a)[4], const uint32_t (&high_b)[4]) {
    uint32_t low_a[4], low_b[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      low_a[i] = __float_as_uint(__uint_as_float(a[i]) - __uint_as_float(high_a[i]));
      low_b[i] = __float_as_uint(__uint_as_float(b[i]) - __uint_as_float(high_b[i]));
    }
    // The tensor cores round toward zero, which would bias a long sum.
    float step[8] = {};
    add(step, low_a, high_b), add(step, high_a, low_b), add(step, high_a, high_b);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += step[i];
  }
};

}  // namespace convpack::cuda
