// A 1x1 layer in 16 bits that also does the work of the step before it. Its pixels pass through
// registers, half a slice at a time, and one half changes while the other is multiplied.
#pragma once

#include "generated/wgmma.cuh"
#include "kernels/families/gemm_sm90/pipeline.cuh"
#include "kernels/families/support/pairs.cuh"

namespace convpack::cuda {

// A norm's factors for half a slice are a row of scales and a row of biases.
constexpr int kHalfChannels = kSliceBytes / sizeof(float), kHalfFactorBytes = 2 * kSliceBytes;
static_assert(kHalfChannels <= PixelNorm::kLeastChannels);

inline __device__ int factor_bytes(const Adjustment& adjustment) {
  return adjustment.gates * kFactorBytes + adjustment.rectifies * 2 * kHalfFactorBytes;
}

template <class Arguments>
__device__ void load_factors(const Arguments& a, const Pipeline& pipeline, int image, int channel) {
  const uint32_t target =
      shared_address(pipeline.memory) + a.layout.factors_at + pipeline.stage * kFactorBytes;
  const Barrier filled = pipeline.filled[pipeline.stage];
  if (a.adjustment.gates) load_box(target, a.maps.side, filled, channel, image);
  if (!a.adjustment.rectifies) return;
  load_box(target, a.maps.side, filled, channel, 0);
  load_box(target + kHalfFactorBytes, a.maps.side, filled, channel + kHalfChannels, 0);
}

template <class G>
class PixelAdjuster {
  using T = typename G::Element;
  using Sums = typename G::Sum[G::kProducts][G::kFilters / 2];
  static constexpr int kSteps = 2;  // Of a half.
  // By product and then by step. The even words are of a lane's upper pixel.
  using Half = uint32_t[G::kProducts * kSteps][4];

  struct Spread {
    uint32_t center;  // Twice.
    float sum, squares;
  };

 public:
  // `first_row` is the warp's, within a tile.
  __device__ PixelAdjuster(const typename G::Arguments& a, const Pipeline& pipeline, int first_row)
      : a_(a), memory_(pipeline.memory), row_(first_row + lane() % 16) {}

  __device__ void prepare(const BlockPlace& place) {
    const auto image_of = [&](int row) {
      return a_.gemm.indexer(place.first_pixel + min(row, place.pixels - 1)).n;
    };
#pragma unroll
    for (int i = 0; i < G::kProducts; ++i) {
      if (a_.adjustment.gates) gates_[i] = run_of(image_of(row_ + 64 * i) - image_of(0));
      spreads_[i][0] = spreads_[i][1] = {};
    }
  }

  // The products of the same half of the slice before must be done.
  template <int Index>
  __device__ void start_half(Sums& sums, int stage, int slice, uint64_t filters) {
    Half& half = halves_[Index];
    const uint32_t pixels = shared_address(memory_) + stage * G::kStageBytes;
    const int factors = a_.layout.factors_at + stage * kFactorBytes;
    pin_all(half);
#pragma unroll
    for (int i = 0; i < G::kProducts * kSteps; ++i) {
      load_fragments(half[i],
                     pixels + (run_of(row_) ^ byte_of(Index, i)) + i / kSteps * 64 * kSliceBytes);
    }
    if (a_.adjustment.gates) gate(half, shared_address(memory_) + factors, Index);
    if (a_.adjustment.rectifies) rectify(half, memory_ + factors, Index);
    if (a_.adjustment.standardizes) {
      if (Index == 0 && slice == 0) choose_centers(half);
      measure(half, a_.gemm.depth - (2 * slice + Index) * kHalfChannels);
    }
    pin_all(half);
    begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < G::kProducts; ++i) {
        start_product(T{}, sums[i], half[i * kSteps + step], filters + byte_of(Index, step) / 16,
                      Index + step > 0 || slice > 0);
      }
    }
    commit_products();
  }

  // Once all products are done.
  __device__ void finish(Sums& sums) {
    pin_all(halves_[0]), pin_all(halves_[1]);
    if (!a_.adjustment.standardizes) return;
    const float share = __frcp_rn(a_.gemm.depth);
#pragma unroll
    for (int row = 0; row < 2 * G::kProducts; ++row) {
      const Spread& spread = spreads_[row / 2][row % 2];
      const auto add = [](float a, float b) { return a + b; };
      const float mean = share * over_row(spread.sum, add);
      const float variance = larger(share * over_row(spread.squares, add) - mean * mean, 0);
      const float factor = rsqrtf(variance + a_.adjustment.epsilon);
#pragma unroll
      for (int i = 0; i < G::kFilters / 4; ++i)
        sums[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2] *= factor;
    }
  }

 private:
  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int byte_of(int half, int i) {
    return (half * kSteps + i % kSteps) * kStepBytes;
  }

  // What this lane points at in the first step of that row.
  static __device__ int run_of(int row) { return swizzled(row, lane() / 16 * 16); }

  // Four lanes share a row.
  template <class Value, class Join>
  static __device__ Value over_row(Value value, const Join& join) {
    value = join(value, __shfl_xor_sync(~0u, value, 1));
    return join(value, __shfl_xor_sync(~0u, value, 2));
  }

  __device__ void gate(Half& half, uint32_t factors, int index) const {
#pragma unroll
    for (int i = 0; i < G::kProducts * kSteps; ++i) {
      uint32_t gates[4];
      load_fragments(gates, factors + (gates_[i / kSteps] ^ byte_of(index, i)));
#pragma unroll
      for (int j = 0; j < 4; ++j)
        half[i][j] = as_bits(__hmul2(as_pair<T>(half[i][j]), as_pair<T>(gates[j])));
    }
  }

  __device__ void rectify(Half& half, const char* factors, int index) const {
#pragma unroll
    for (int run = 0; run < 2 * kSteps; ++run) {
      const auto pair_of = [&](int row) {
        return *reinterpret_cast<const float2*>(
            factors + swizzled(2 * index + row, 32 * run + lane() % 4 * 8));
      };
      const float2 scale = pair_of(0), bias = pair_of(1);
#pragma unroll
      for (int row = 0; row < 2 * G::kProducts; ++row) {
        uint32_t& word = half[row / 2 * kSteps + run / 2][run % 2 * 2 + row % 2];
        const float2 x = widened<T>(word);
        word = rectified<T>(x.x * scale.x + bias.x, x.y * scale.y + bias.y);
      }
    }
  }

  // The value nearest to zero within the range of a pixel's first channels. It takes a large mean
  // out before the squares, and costs no rounding where there is none.
  __device__ void choose_centers(const Half& half) {
    using Pair = PairOf<T>;
#pragma unroll
    for (int row = 0; row < 2 * G::kProducts; ++row) {
      const auto extreme = [&](const auto& join) {
        const auto of_step = [&](int step) {
          const uint32_t* words = half[row / 2 * kSteps + step] + row % 2;
          return join(as_pair<T>(words[0]), as_pair<T>(words[2]));
        };
        const Pair pair = over_row(join(of_step(0), of_step(1)), join);
        return join(pair, __lowhigh2highlow(pair));
      };
      const Pair least = extreme([](Pair a, Pair b) { return __hmin2(a, b); });
      const Pair most = extreme([](Pair a, Pair b) { return __hmax2(a, b); });
      spreads_[row / 2][row % 2].center = as_bits(__hmin2(__hmax2(as_pair<T>(0), least), most));
    }
  }

  // What lies beyond `channels` is zero, and stays so.
  __device__ void measure(Half& half, int channels) {
#pragma unroll
    for (int run = 0; run < 2 * kSteps; ++run) {
      const uint32_t sign = 8 * run < channels ? narrowed<T>(-1, -1) : 0;
#pragma unroll
      for (int row = 0; row < 2 * G::kProducts; ++row) {
        Spread& spread = spreads_[row / 2][row % 2];
        uint32_t& word = half[row / 2 * kSteps + run / 2][run % 2 * 2 + row % 2];
        word = as_bits(__hfma2(as_pair<T>(spread.center), as_pair<T>(sign), as_pair<T>(word)));
        const float2 x = widened<T>(word);
        spread.sum += x.x + x.y;
        spread.squares = x.y * x.y + (x.x * x.x + spread.squares);
      }
    }
  }

  const typename G::Arguments& a_;
  const char* memory_;
  int row_;
  int gates_[G::kProducts] = {};
  Spread spreads_[G::kProducts][2];
  Half halves_[2] = {};
};

}  // namespace convpack::cuda
