// The arithmetic of attention that never writes its scores. A warp keeps its queries' results in
// registers, and rescales them whenever a new block of 64 keys raises a row's largest score.
#pragma once

#include "kernels/families/attention/panels.cuh"
#include "kernels/problem/image.h"

namespace convpack::cuda {

inline bool needs_adjustments(const Attention& a) {
  return a.bias.data || a.mask.data || a.is_causal || !(a.scale > 0);
}

// Of one of a lane's scores.
__device__ __forceinline__ int column_of(int i) { return i / 4 * 8 + i % 2 + threadIdx.x % 4 * 2; }

template <int Count = 32>
__device__ __forceinline__ void hide_from(float (&scores)[32], int column) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (column_of(i) >= column) scores[i] = -INFINITY;
  }
}

// Of one lane's two rows. Unless it `Adjusts`, scores come without their scale, which is positive.
template <bool Adjusts>
class RunningSoftmax {
 public:
  __device__ explicit RunningSoftmax(float scale) : factor_(Adjusts ? 1.f : scale * kLog2E) {}

  // Turns the first `Scores` into weights, and rescales `results` to suit them.
  template <int Scores = 32, int Count>
  __device__ __forceinline__ void update(float (&scores)[32], float (&results)[Count]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto own = [row](int i) { return i / 2 * 4 + 2 * row + i % 2; };
      float top = scores[own(0)];
#pragma unroll
      for (int i = 1; i < Scores / 2; ++i) top = fmaxf(top, scores[own(i)]);
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      top = fmaxf(top * factor_, tops_[row]);
      const float base = top == -INFINITY ? 0 : top;  // So far, the row is wholly masked.
      const float correction = power(tops_[row] - base);
      float total = totals_[row] * correction;
#pragma unroll
      for (int i = 0; i < Scores / 2; ++i)
        total += scores[own(i)] = power(scores[own(i)] * factor_ - base);
#pragma unroll
      for (int i = 0; i < Count / 2; ++i) results[own(i)] *= correction;
      tops_[row] = top, totals_[row] = total;
    }
  }

  template <int Count>
  __device__ void finish(float (&results)[Count], bool turns_nan_to_zero) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float total = totals_[row] + __shfl_xor_sync(~0u, totals_[row], 1);
      total += __shfl_xor_sync(~0u, total, 2);
      const float share = __fdividef(1, total);
      const bool is_zero = turns_nan_to_zero && !(total > 0);
#pragma unroll
      for (int i = 0; i < Count / 2; ++i) {
        float& result = results[i / 2 * 4 + 2 * row + i % 2];
        result = is_zero ? 0 : result * share;
      }
    }
  }

 private:
  static constexpr float kLog2E = 1.44269504f;

  // A mask may add the lowest float, which leaves no room for a factor before the difference.
  static __device__ float power(float difference) {
    if (Adjusts) difference *= kLog2E;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(difference));
    return difference;
  }

  float factor_;
  float tops_[2] = {-INFINITY, -INFINITY}, totals_[2] = {};
};

// The bias, the mask and causality, for one lane's scores.
template <class T>
class Adjustments {
 public:
  __device__ Adjustments(const Attention& a, Stack::Position position, int first_query)
      : a_(a), position_(position), query_(first_query + threadIdx.x % 32 / 4) {}

  __device__ void load_bias(float (&bias)[32], int first_key) const {
    if (a_.bias.data == nullptr) return;
    if (sizeof(T) == 4 || a_.bias_type == DataType::kFloat32) {
      load_pairs<float>(bias, first_key);
    } else {
      load_pairs<T>(bias, first_key);
    }
  }

  __device__ void apply(float (&scores)[32], const float (&bias)[32], int first_key) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i] = scores[i] * a_.scale + bias[i];
    if (a_.mask.data != nullptr) {
      const uint8_t* rows[] = {row<uint8_t>(a_.mask, 0), row<uint8_t>(a_.mask, 1)};
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int key = min(first_key + column_of(i), a_.keys - 1);
        if (!rows[i / 2 % 2][key * a_.mask.column_stride]) scores[i] = a_.fill;
      }
    }
    if (a_.is_causal && first_key + kPanelRows > query_) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (first_key + column_of(i) > query_ + i / 2 % 2 * 8) scores[i] = -INFINITY;
      }
    }
  }

 private:
  template <class Element>
  __device__ const Element* row(const Matrices& matrices, int half) const {
    return position_.row<const Element>(matrices, min(query_ + 8 * half, a_.queries - 1));
  }

  template <class Element>
  __device__ void load_pairs(float (&bias)[32], int first_key) const {
    const int first = first_key + column_of(0);
    const Element* rows[] = {row<Element>(a_.bias, 0) + first, row<Element>(a_.bias, 1) + first};
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      const auto pair = Run<Element, 2>::load_or_zero(rows[i / 2 % 2] + i / 4 * 8,
                                                      i / 4 * 8 < a_.keys - first_key);
      bias[i] = pair[0], bias[i + 1] = pair[1];
    }
  }

  const Attention& a_;
  Stack::Position position_;
  int query_;
};

}  // namespace convpack::cuda
