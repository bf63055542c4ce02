// Tensor cores have no 16-bit integers. Up to kMostShortDepth, the products of their high and low
// bytes each fit 32 bits, and so are put together only once, at the end.
#pragma once

#include "kernels/families/gemm_sm80/loaders.cuh"
#include "kernels/families/support/tensor_core.cuh"

namespace convpack::cuda {

template <class T, int Rows, int Columns>
class ShortSums {
  using Part = WarpSums<Rows, Columns, int>;

 public:
  // A product of bytes takes two steps of shorts, so an odd step has nothing left to do.
  __device__ __forceinline__ void add_step(const char* pixels, const char* filters, int step) {
    constexpr bool kSigned = std::is_signed_v<T>;
    if (step % 2 == 1) return;
    const int lane = threadIdx.x % 32;
    Bytes a[Part::kRowTiles];
#pragma unroll
    for (int i = 0; i < Part::kRowTiles; ++i)
      a[i] = load<2>(pixels, 16 * i + lane % 16, step * kStepBytes + lane / 16 * 16);
#pragma unroll
    for (int j = 0; j < Part::kColumnTiles; j += 2) {
      const Bytes b =
          load<1>(filters, 8 * j + lane / 16 * 8 + lane % 8, step * kStepBytes + lane / 8 % 2 * 16);
#pragma unroll
      for (int tile = 0; tile < 2 * Part::kRowTiles; ++tile) {
        const int i = tile / 2, k = tile % 2;
        multiply_bytes<kSigned, true>(high_.tile[i][j + k], a[i].high, b.high[k], b.high[k + 2]);
        multiply_bytes<kSigned, false>(middle_.tile[i][j + k], a[i].high, b.low[k], b.low[k + 2]);
        multiply_bytes<false, false>(low_.tile[i][j + k], a[i].low, b.low[k], b.low[k + 2]);
        multiply_bytes<false, true>(middle_.tile[i][j + k], a[i].low, b.high[k], b.high[k + 2]);
      }
    }
  }

  __device__ __forceinline__ WarpSums<Rows, Columns> biased(const Epilogue& epilogue,
                                                            int first_filter) const {
    WarpSums<Rows, Columns> totals;
#pragma unroll
    for (int at = 0; at < Part::kRowTiles * Part::kColumnTiles * 4; ++at) {
      const int i = at / 4 / Part::kColumnTiles, j = at / 4 % Part::kColumnTiles, k = at % 4;
      const int64_t sum = int64_t{high_.tile[i][j][k]} * 65536 +
                          int64_t{middle_.tile[i][j][k]} * 256 + low_.tile[i][j][k];
      totals.tile[i][j][k] = epilogue.bytes.biased_wide(
          sum, min(first_filter + Part::column(j) + k % 2, epilogue.y.c - 1));
    }
    return totals;
  }

 private:
  struct Bytes {
    uint32_t low[4], high[4];
  };

  // Of two steps. The two fragments that hold one row's step lie `Apart`.
  template <int Apart>
  static __device__ __forceinline__ Bytes load(const char* rows, int row, int byte) {
    Bytes bytes;
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      uint32_t words[4];
      load_fragments(words, shared_address(rows) + swizzled(row, byte + step * kStepBytes));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t first = words[i * (3 - Apart)], second = words[i * (3 - Apart) + Apart];
        bytes.low[2 * step + i] = __byte_perm(first, second, kLowBytes);
        bytes.high[2 * step + i] = __byte_perm(first, second, kHighBytes);
      }
    }
    return bytes;
  }

  Part high_, middle_, low_;
};

}  // namespace convpack::cuda
