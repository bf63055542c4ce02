// The steps of the epilogue that only integer tensors have. Those on bytes serve int8 and uint8
// alike.
#pragma once

#include <cmath>
#include <cstring>

#include "kernels/problem/portable.h"

namespace convpack {

struct Requantization {
  static constexpr int kLookupBytes = 256, kSplitChannels = 32;

  // Where a channel stands among so many split ones. It is the order in which a lane finds them.
  static constexpr int split_place(int channel) {
    return channel / 16 * 16 + channel % 8 / 2 * 4 + channel % 16 / 8 * 2 + channel % 2;
  }

  // A model may quantize the convolution's own result before it goes on. Its rounding is kept, and
  // the values then arrive in its steps.
  template <int Count>
  CONVPACK_PORTABLE void round_inner(float (&values)[Count]) const {
    if (inner_scale == 0) return;
    CONVPACK_UNROLL
    for (int i = 0; i < Count; ++i) {
      values[i] =
          (fminf(fmaxf(values[i], inner_min), inner_max) + kRounder - kRounder) * inner_scale;
    }
  }

  // A model in 16 bits may also quantize the factor of a SiLU or a hard swish.
  CONVPACK_PORTABLE float rounded_gate(float gate) const {
    const float steps = fminf(fmaxf(gate * gate_reciprocal, gate_min), gate_max);
    return (steps + kRounder - kRounder) * gate_scale;
  }

  // Of the `index`th of four bytes. Conversions are slow on a GPU, so it goes into a float's low
  // bits.
  CONVPACK_PORTABLE float addend(uint32_t residuals, int index) const {
    return unsigned_addend(residuals ^ 0x01010101u * sign_bit, index);
  }

  CONVPACK_PORTABLE float unsigned_addend(uint32_t residuals, int index) const {
#ifdef __CUDA_ARCH__
    const float offset =
        __uint_as_float(__byte_perm(residuals, __float_as_uint(kRounder), 0x7640 + index));
#else
    const float offset = kRounder + (residuals >> 8 * index & 0xff);
#endif
    return (offset - residual_zero) * residual_scale;
  }

  // Of a 16-bit residual.
  CONVPACK_PORTABLE float addend(int residual) const {
    return (residual - (residual_zero - kRounder - sign_bit)) * residual_scale;
  }

#ifdef __CUDACC__
  // Of the `index`th of two, which have been made unsigned.
  __device__ float short_addend(uint32_t residuals, int index) const {
    const uint32_t bits = __byte_perm(residuals, __float_as_uint(kRounder), 0x7610 + 0x22 * index);
    return (__uint_as_float(bits) - residual_zero) * residual_scale;
  }
#endif

  // The low half counts y's steps from its lowest value.
  CONVPACK_PORTABLE uint32_t short_bits(float value) const {
    const float lowest = y_zero - kRounder;  // Counted from the zero point.
    const float steps = fminf(fmaxf(value * y_reciprocal, lowest), lowest + 65535);
    const float offset = steps + kRounder - lowest;
    uint32_t bits;
    memcpy(&bits, &offset, sizeof bits);
    return bits;
  }

  template <class Short>
  CONVPACK_PORTABLE Short rounded(float value) const {
    return static_cast<Short>(short_bits(value) ^ sign_bit);
  }

  CONVPACK_PORTABLE float biased_wide(int64_t sum, int filter) const {
    return static_cast<float>(sum + reinterpret_cast<const int64_t*>(bias)[filter]);
  }

  // Counts them in y's steps, from its lowest value.
  template <int Count>
  CONVPACK_PORTABLE void to_steps(float (&values)[Count]) const {
    if (y_reciprocal == 1 && y_zero == kRounder) return;
    // The zero point comes after the rounding, or an odd one would turn ties to odd.
    CONVPACK_UNROLL
    for (int i = 0; i < Count; ++i) values[i] = fmaf(values[i], y_reciprocal, kRounder) - y_zero;
  }

  // Turns values into the words of their bytes. A last word may hold two.
  template <int Count>
  CONVPACK_PORTABLE void pack(uint32_t (&words)[(Count + 3) / 4], float (&values)[Count]) const {
    to_steps(values);
    saturate(words, values);
    if (lookup != nullptr) {
      CONVPACK_UNROLL
      for (uint32_t& word : words) word = looked_up(word);
    } else {
      CONVPACK_UNROLL
      for (uint32_t& word : words) word ^= 0x01010101u * sign_bit;
    }
  }

  // From steps to unsigned bytes.
  template <int Count>
  static CONVPACK_PORTABLE void saturate(uint32_t (&words)[(Count + 3) / 4],
                                         const float (&steps)[Count]) {
    CONVPACK_UNROLL
    for (int i = 0; i < Count; i += 4) {
      const uint32_t upper = i + 3 < Count ? shifted_in(0, steps[i + 2], steps[i + 3]) : 0;
      words[i / 4] = shifted_in(upper, steps[i], steps[i + (Count > 1)]);
    }
  }

  CONVPACK_PORTABLE uint32_t looked_up(uint32_t word) const {
#ifdef __CUDA_ARCH__
    const auto at = [&](int i) { return __ldg(lookup + __byte_perm(word, 0, 0x4440 + i)); };
    return __byte_perm(__byte_perm(at(0), at(1), 0x40), __byte_perm(at(2), at(3), 0x40), 0x5410);
#else
    const auto at = [&](int i) { return uint32_t{lookup[word >> 8 * i & 0xff]} << 8 * i; };
    return at(0) | at(1) | at(2) | at(3);
#endif
  }

  // Rounds and saturates two values, into the low bytes.
  static CONVPACK_PORTABLE uint32_t shifted_in(uint32_t upper, float first, float second) {
#ifdef __CUDA_ARCH__
    asm("{ .reg .s32 a, b; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;"
        "cvt.pack.sat.u8.s32.b32 %0, b, a, %0; }"
        : "+r"(upper)
        : "f"(first), "f"(second));
    return upper;
#else
    const auto saturated = [](float x) { return uint32_t(rintf(fminf(fmaxf(x, 0), 255))); };
    return upper << 16 | saturated(second) << 8 | saturated(first);
#endif
  }

  const int* bias = nullptr;  // 64-bit numbers for a 16-bit type. Null in fixed point.
  int sign_bit = 0;  // Adding or flipping it makes an integer unsigned, and keeps the order.
  int x_zero_point = 0;
  // May be null. For each of the Overhangs, `bias` for a kernel that pads with zeros.
  const int* edge_biases = nullptr;
  float inner_scale = 0, inner_min = 0, inner_max = 0;
  float residual_scale = 0, y_reciprocal = 1;
  float residual_zero = 0, y_zero = 0;  // kRounder plus, and minus, the zero point made unsigned.
  const uint8_t* lookup = nullptr;  // If set, what to store for each result, from the lowest up.
  bool writes_floats = false;
  float* peak = nullptr;  // Is raised to the largest magnitude, before the output's scale.
  const int* weight_zeros = nullptr;  // If set, the weights have four bits and these zero points.
  float gate_scale = 0, gate_reciprocal = 0, gate_min = 0, gate_max = 0;
  // May be null. 16-bit weights again, for warpgroups. Each tap of a filter has the low bytes of
  // kSplitChannels channels, then their high bytes, and so on, with zeros for padding.
  const void* split_weights = nullptr;
};

// The zero point's share of a sum may overflow before the bias takes it away again.
CONVPACK_PORTABLE float biased(int sum, int bias) {
  return static_cast<float>(
      static_cast<int>(static_cast<uint32_t>(sum) + static_cast<uint32_t>(bias)));
}

}  // namespace convpack
