// From a lane's sums to a patch of results in shared memory, which may hold the residuals first.
// The sums are transposed: a lane has two filters, and so only two scales and biases to load.
#pragma once

#include "kernels/families/gemm_sm90/ptx.cuh"
#include "kernels/families/resident/layout.h"
#include "kernels/families/support/integers.cuh"
#include "kernels/families/support/pairs.cuh"

namespace convpack::cuda {

template <class T, int Pixels>
class ResidentResults {
  static constexpr int kValues = Pixels / 2, kWordValues = 4 / sizeof(T);
  static constexpr int kRowBytes = ResidentTile::kFilters * sizeof(T);
  // A transposition moves 16 bits, so two bytes must be adjacent filters. Their map sees to that.
  static constexpr int kFiltersApart = kIsByte<T> ? 1 : 8;

 public:
  // The warp has the `warp`th 16 filters from `first` on, of which those before `end` exist.
  __device__ ResidentResults(const Epilogue& epilogue, int first, int end, int warp)
      : epilogue_(epilogue), warp_(warp), exists_(first + 16 * warp < end) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int filter =
          min(first + 16 * warp + lane() / 4 * (kIsByte<T> ? 2 : 1) + i * kFiltersApart, end - 1);
      const auto from_row = [&](int row) { return epilogue.table[row * epilogue.y.c + filter]; };
      scales_[i] = from_row(0), biases_[i] = from_row(1);
      if constexpr (kIsByte<T>) {
        integer_biases_[i] = epilogue.bytes.bias[filter];
      } else if (epilogue.post_affine) {
        post_scales_[i] = from_row(2), post_biases_[i] = from_row(3);
      }
    }
  }

  __device__ void finish(SumOf<T> (&sums)[kValues], uint32_t patch, uint32_t lookup) const {
    if (!exists_) return;
    const uint32_t row = row_in(patch);
    float values[kValues];
    scale(values, sums);
    if constexpr (kIsByte<T>) epilogue_.bytes.round_inner(values);
    if (epilogue_.residual_place == Residual::kBefore) add_residuals(values, row);
    epilogue_.activation.apply<T>(values);
    if (!kIsByte<T> && epilogue_.post_affine) {
#pragma unroll
      for (int i = 0; i < kValues; ++i)
        values[i] = epilogue_.post(values[i], post_scales_[own(i)], post_biases_[own(i)]);
    }
    if (epilogue_.residual_place == Residual::kAfter) add_residuals(values, row);
    store</*MayLookUp=*/true>(values, row, lookup);
  }

  // For an epilogue with nothing but a scale and a bias.
  __device__ void finish_affine(SumOf<T> (&sums)[kValues], uint32_t patch) const {
    if (!exists_) return;
    float values[kValues];
    scale(values, sums);
    store</*MayLookUp=*/false>(values, row_in(patch));
  }

 private:
  static constexpr int kFours = kValues / kWordValues / 4, kFourBytes = 8 * kWordValues * kRowBytes;

  static __device__ int lane() { return threadIdx.x % 32; }

  // Which of the lane's filters a sum belongs to.
  static __device__ constexpr int own(int sum) { return sum / 2 % 2; }

  // Four fragments are 16 pixels of two runs of filters, or 32 of one.
  __device__ uint32_t row_in(uint32_t patch) const {
    const int pixel = kIsByte<T> ? lane() : lane() / 16 * 8 + lane() % 8;
    const int run = kIsByte<T> ? warp_ ^ pixel / 2 % 4 : (2 * warp_ + lane() / 8 % 2) ^ pixel % 8;
    return patch + pixel * kRowBytes + 16 * run;
  }

  __device__ void scale(float (&values)[kValues], SumOf<T> (&sums)[kValues]) const {
    if constexpr (kIsByte<T>) {
      if (__any_sync(~0u, integer_biases_[0] | integer_biases_[1])) {
#pragma unroll
        for (int i = 0; i < kValues; ++i) sums[i] = uint32_t(sums[i]) + integer_biases_[own(i)];
      }
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = sums[i] * scales_[own(i)] + biases_[own(i)];
  }

  __device__ void add_residuals(float (&values)[kValues], uint32_t row) const {
#pragma unroll
    for (int four = 0; four < kFours; ++four) {
      uint32_t words[4];
      load_transposed_fragments(words, row + four * kFourBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* own = values + (4 * four + i) * kWordValues;
        if constexpr (kIsByte<T>) {
          const uint32_t word = std::is_signed_v<T> ? words[i] ^ 0x80808080 : words[i];
#pragma unroll
          for (int j = 0; j < 4; ++j)
            own[j] += epilogue_.bytes.unsigned_addend(word, j % 2 * 2 + j / 2);
        } else {
          const float2 pair = widened<T>(words[i]);
          own[0] += epilogue_.residual_factor * pair.x,
              own[1] += epilogue_.residual_factor * pair.y;
        }
      }
    }
  }

  template <bool MayLookUp>
  __device__ void store(float (&values)[kValues], uint32_t row, uint32_t lookup = 0) const {
    uint32_t words[kFours][4];
    const auto each_word = [&](const auto& function) {
#pragma unroll
      for (int i = 0; i < 4 * kFours; ++i) function(words[i / 4][i % 4], values + i * kWordValues);
    };
    if constexpr (kIsByte<T>) {
      epilogue_.bytes.to_steps(values);
      each_word([](uint32_t& word, const float* own) {
        const uint32_t upper = Requantization::shifted_in(0, own[1], own[3]);
        word = Requantization::shifted_in(upper, own[0], own[2]);
      });
      to_stored_bytes<T>(reinterpret_cast<uint32_t (&)[4 * kFours]>(words),
                         MayLookUp && epilogue_.bytes.lookup != nullptr, lookup);
    } else {
      each_word([](uint32_t& word, const float* own) { word = narrowed<T>(own[0], own[1]); });
    }
#pragma unroll
    for (int four = 0; four < kFours; ++four)
      store_transposed_fragments(row + four * kFourBytes, words[four]);
  }

  const Epilogue& epilogue_;
  int warp_;
  bool exists_;
  float scales_[2], biases_[2], post_scales_[2] = {}, post_biases_[2] = {};
  int integer_biases_[2] = {};
};

}  // namespace convpack::cuda
