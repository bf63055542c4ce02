// 16-bit integers as four products of bytes, as in gemm_sm80/short_sums.cuh. The pixels are split
// in registers, half a slice at a time. The filters come split: see Requantization::split_weights.
#pragma once

#include "generated/wgmma.cuh"
#include "kernels/families/gemm_sm90/pipeline.cuh"
#include "kernels/families/support/mma.cuh"

namespace convpack::cuda {

template <class G>
class ShortProducts {
  using Sums = float[G::kProducts][G::kFilters / 2];
  using Part = int[G::kProducts][G::kFilters / 2];
  using High = std::conditional_t<std::is_signed_v<typename G::Element>, int8_t, uint8_t>;

  struct Half {
    uint32_t low[G::kProducts][4], high[G::kProducts][4];
  };

  static_assert(G::kSliceChannels == 2 * Requantization::kSplitChannels);

 public:
  // `first_row` is the warp's, within a tile.
  __device__ ShortProducts(const typename G::Arguments& a, const Pipeline& pipeline, int first_row)
      : a_(a), memory_(shared_address(pipeline.memory)), first_row_(first_row) {}

  __device__ void prepare(const BlockPlace& place) {
    const Convolution& conv = a_.gemm.conv;
    const bool has_edges = conv.epilogue.bytes.edge_biases != nullptr;
#pragma unroll
    for (int row = 0; row < 2 * G::kProducts; ++row) {
      const int own = min(first_row_ + row / 2 * 64 + row % 2 * 8 + lane() / 4, place.pixels - 1);
      const int overhang =
          has_edges ? a_.overhangs.at(a_.gemm.indexer(place.first_pixel + own), conv.x) : 0;
      biases_at_[row] = overhang * conv.epilogue.y.c + place.first_filter + lane() % 4 * 2;
    }
    filters_ = place.filters;
  }

  // The products of the same half of the slice before must be done.
  template <int Index>
  __device__ void start_half(Sums&, int stage, int slice, uint64_t filters) {
    const int channel = a_.slices_per_tap.divide(slice).remainder * G::kSliceChannels +
                        Index * Requantization::kSplitChannels;
    if (Index > 0 && channel >= a_.gemm.group_channels.value()) return commit_products();

    Half& half = halves_[Index];
    pin_all(half.low), pin_all(half.high);
#pragma unroll
    for (int i = 0; i < 2 * G::kProducts; ++i) {
      uint32_t words[4];
      load_fragments(words, memory_ + stage * G::kStageBytes + i / 2 * 64 * kSliceBytes +
                                (swizzled(first_row_ + lane() % 16, lane() / 16 * 16) ^
                                 (2 * Index + i % 2) * kStepBytes));
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        half.low[i / 2][i % 2 * 2 + row] = __byte_perm(words[row], words[row + 2], kLowBytes);
        half.high[i / 2][i % 2 * 2 + row] = __byte_perm(words[row], words[row + 2], kHighBytes);
      }
    }
    pin_all(half.low), pin_all(half.high);

    const uint64_t low = filters + 2 * Index * kStepBytes / 16, high = low + kStepBytes / 16;
    const bool adds = Index > 0 || slice > 0;
    begin_products();
#pragma unroll
    for (int i = 0; i < G::kProducts; ++i) {
      start_product(High{}, uint8_t{}, middle_[i], half.high[i], low, adds);
      start_product(High{}, int8_t{}, high_[i], half.high[i], high, adds);
      start_product(uint8_t{}, uint8_t{}, low_[i], half.low[i], low, adds);
      start_product(uint8_t{}, int8_t{}, middle_[i], half.low[i], high, true);
    }
    commit_products();
  }

  // Once all products are done. The sums get their integer biases.
  __device__ void finish(Sums& sums) {
    const Requantization& bytes = a_.gemm.conv.epilogue.bytes;
    const auto* biases =
        reinterpret_cast<const int64_t*>(bytes.edge_biases ? bytes.edge_biases : bytes.bias);
    for (Half& half : halves_) pin_all(half.low), pin_all(half.high);
#pragma unroll
    for (int pair = 0; pair < G::kProducts * G::kFilters / 4; ++pair) {
      const int i = pair / (G::kFilters / 4), first = 2 * (pair % (G::kFilters / 4));
      const int column = first / 4 * 8;
      const auto bias = Run<int64_t, 2>::load_or_zero(
          biases + biases_at_[2 * i + pair % 2] + column, column < filters_);
#pragma unroll
      for (int j = first; j < first + 2; ++j) {
        pin(high_[i][j]), pin(middle_[i][j]), pin(low_[i][j]);
        sums[i][j] = int64_t{high_[i][j]} * 65536 + int64_t{middle_[i][j]} * 256 + low_[i][j] +
                     bias.element[j % 2];
      }
    }
  }

 private:
  static __device__ int lane() { return threadIdx.x % 32; }

  const typename G::Arguments& a_;
  uint32_t memory_;
  int first_row_, filters_;
  int biases_at_[2 * G::kProducts];
  Half halves_[2] = {};
  Part high_ = {}, middle_ = {}, low_ = {};
};

}  // namespace convpack::cuda
