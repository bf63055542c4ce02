// Between runs as memory holds them and floats. Integers of either sign are unsigned types here.
#pragma once

#include "kernels/problem/quantizer.h"
#include "kernels/problem/requantization.h"

namespace convpack::cuda {

// A word of such elements.
template <class T>
constexpr uint32_t kOnes = kIsByte<T> ? 0x01010101 : 0x00010001;

// Conversions are slow, so integers go through a float's low bits.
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

class RunWriter {
 public:
  static bool suits(const Format& grid) {
    return !is_integer(grid.type) ||
           (grid.lowest == lowest_of(grid.type) && grid.highest == highest_of(grid.type) &&
            Quantizer::suits(grid));
  }

  explicit RunWriter(const Format& grid)
      : quantizer_({grid.type, grid.scale, grid.zero - grid.lowest, 0, grid.highest - grid.lowest}),
        sign_bit_(-grid.lowest) {}

  template <int Width, class T>
  __device__ void store(T* target, const float* values) const {
    if constexpr (std::is_integral_v<T>) {
      const auto word_at = [&](int i) {
        if constexpr (kIsByte<T>) {
          const auto step = [&](int j) { return quantizer_(values[j]); };
          const uint32_t upper = Requantization::shifted_in(0, step(i + 2), step(i + 3));
          return Requantization::shifted_in(upper, step(i), step(i + 1));
        } else {
          return __byte_perm(__float_as_uint(quantizer_.beside_rounder(values[i])),
                             __float_as_uint(quantizer_.beside_rounder(values[i + 1])), 0x5410);
        }
      };
      Run<uint32_t, Width * sizeof(T) / 4> words;
#pragma unroll
      for (int i = 0; i < Width; i += 4 / sizeof(T))
        words.element[i * sizeof(T) / 4] = word_at(i) ^ kOnes<T> * sign_bit_;
      words.store(reinterpret_cast<uint32_t*>(target));
    } else {
      Run<T, Width>::rounded(values).store(target);
    }
  }

 private:
  Quantizer quantizer_;  // Counts from the lowest value.
  int sign_bit_;
};

// Whether one such type serves both.
inline bool are_alike(DataType a, DataType b) {
  return a == b || (is_integer(a) && is_integer(b) && size_of(a) == size_of(b));
}

}  // namespace convpack::cuda
