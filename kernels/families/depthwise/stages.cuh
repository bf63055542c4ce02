// The steps of the tiled kernel. Each takes one chunk of channels of one tile, from shared memory
// to shared memory. A pixel there is kChunkBytes.
#pragma once

#include "kernels/families/depthwise/tiled.h"
#include "kernels/families/gemm_sm80/split_depth.cuh"
#include "kernels/families/support/filter_order.cuh"
#include "kernels/families/support/pairs.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {

struct TiledArguments {
  Convolution conv;
  DepthwiseBlock block;
  InnerLayer depthwise;
  TiledLayout layout;
  PixelIndexer tile_indexer;
  Sweep sweep;
  Divisor chunk_groups, rows, patch_width, input_runs;
  int strips, width;  // Of a tile.
};

// Without an expansion, the patch comes straight from the image.
template <class T>
__device__ void load_patch(const TiledArguments& a, char* patch, Pixel origin, int first_channel) {
  constexpr int kLanes = kChunkBytes / kVectorBytes;
  const Image& x = a.conv.x;
  const int run = threadIdx.x % kLanes, channel = first_channel + run * kVectorWidth<T>;
  const int count = a.layout.patch_height * a.layout.patch_width;
#pragma unroll 2
  for (int i = threadIdx.x / kLanes; i < count; i += blockDim.x / kLanes) {
    const auto [row, column] = a.patch_width.divide(i);
    const Pixel source{origin.n, origin.h + row, origin.w + column};
    copy_global_to_shared<kVectorBytes>(shared_address(patch) + row * a.layout.patch_pitch +
                                            column * kChunkBytes + run * kVectorBytes,
                                        x.at<const T>(source, channel),
                                        channel < x.c && x.contains(source.h, source.w));
  }
  commit_copies();
}

// Bytes become fp16 on their way, which holds them, their products and a window's sum exactly.
template <>
inline __device__ void load_patch<uint8_t>(const TiledArguments& a, char* patch, Pixel origin,
                                           int first_channel) {
  constexpr int kLanes = kChunkBytes / kVectorBytes, kInFlight = 4;
  constexpr uint32_t kEachByte = 0x01010101, kHalf1024 = 0x64646464;  // Whose low byte counts ones.
  const Image& x = a.conv.x;
  const Requantization& bytes = a.conv.epilogue.bytes;
  const int run = threadIdx.x % kLanes, channel = first_channel + run * 8,
            step = blockDim.x / kLanes;
  const int count = a.layout.patch_height * a.layout.patch_width;
  const uint32_t padding = kEachByte * uint8_t(bytes.x_zero_point),
                 signs = kEachByte * bytes.sign_bit;
  const __half2 excess = __float2half2_rn(1024 + bytes.sign_bit);
  const auto halves = [&](uint32_t word, int selector) {
    return as_bits(
        __hsub2(as_pair<__half>(__byte_perm(word ^ signs, kHalf1024, selector)), excess));
  };
  for (int first = threadIdx.x / kLanes; first < count; first += kInFlight * step) {
    uint2 runs[kInFlight];
    int places[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto [row, column] = a.patch_width.divide(min(first + i * step, count - 1));
      const Pixel source{origin.n, origin.h + row, origin.w + column};
      const bool inside = channel < x.c && x.contains(source.h, source.w);
      runs[i] = inside ? *reinterpret_cast<const uint2*>(x.at<const uint8_t>(source, channel))
                       : uint2{padding, padding};
      places[i] = row * a.layout.patch_pitch + column * kChunkBytes + run * kVectorBytes;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * step >= count) break;
      *reinterpret_cast<uint4*>(patch + places[i]) = {
          halves(runs[i].x, 0x4140), halves(runs[i].x, 0x4342), halves(runs[i].y, 0x4140),
          halves(runs[i].y, 0x4342)};
    }
  }
}

// The 1x1 layer before the depthwise one. It computes only the part of the patch that lies inside
// the image: the rest is the depthwise layer's padding.
template <class T>
class Expansion {
 public:
  __device__ Expansion(const TiledArguments& a, char* shared, Pixel origin)
      : a_(a), shared_(shared), origin_(origin) {
    const Image& x = a.conv.x;
    top_ = max(0, -origin.h), left_ = max(0, -origin.w);
    width_ = max(0, min(a.layout.patch_width, x.w - origin.w) - left_);
    pixels_ = width_ * max(0, min(a.layout.patch_height, x.h - origin.h) - top_);
  }

  // Touches shared memory alone.
  __device__ void clear_padding() const {
    if (pixels_ == a_.layout.patch_height * a_.layout.patch_width) return;
    for (int i = threadIdx.x; i < a_.layout.results_at / kVectorBytes; i += blockDim.x) {
      reinterpret_cast<uint4*>(shared_)[i] = {};
    }
  }

  __device__ void load_inputs() const {
    const Image& x = a_.conv.x;
    const int reciprocal = (1 << 20) / max(width_, 1) + 1;  // Exact for the sizes of a patch.
#pragma unroll 2
    for (int item = threadIdx.x; item < pixels_ * a_.input_runs.value(); item += blockDim.x) {
      const auto [pixel, run] = a_.input_runs.divide(item);
      const int down = pixel * reciprocal >> 20;
      const int row = top_ + down, column = left_ + pixel - down * width_;
      copy_run(a_.layout.inputs_at, pixel, run,
               x.at<const T>({origin_.n, origin_.h + row, origin_.w + column}, 0), true);
      if (run == 0) places()[pixel] = row * a_.layout.patch_pitch + column * kChunkBytes;
    }
    commit_copies();
  }

  __device__ void load_filters(int first) const {
    for (int item = threadIdx.x; item < kChunkChannels * a_.input_runs.value();
         item += blockDim.x) {
      const auto [column, run] = a_.input_runs.divide(item);
      const int filter = first + filter_of_column(column);
      copy_run(a_.layout.filters_at, column, run,
               static_cast<const T*>(a_.block.expansion.weights) + filter * a_.conv.x.c,
               filter < a_.conv.groups);
    }
    commit_copies();
  }

  // Waits for the loads, and for the block to be done with the patch.
  __device__ void fill_patch(int first_channel) const {
    const InnerLayer& layer = a_.block.expansion;
    const int lane = threadIdx.x % 32, pitch = a_.layout.input_pitch;
    const float* factors =
        layer.table + min(first_channel + first_filter_of_lane(), a_.conv.groups - 8);
    const auto scale = Run<float, 8>::load(factors),
               bias = Run<float, 8>::load(factors + a_.conv.groups);
    wait_for_copies<0>();
    __syncthreads();

    const uint32_t filters = shared_address(shared_) + a_.layout.filters_at;
#pragma unroll 1
    for (int first = threadIdx.x / 32 * 16; first < pixels_; first += blockDim.x / 2) {
      const uint32_t inputs = shared_address(shared_) + a_.layout.inputs_at +
                              min(first + lane % 16, pixels_ - 1) * pitch + lane / 16 * 16;
      WarpSums<16, kChunkChannels> sums;
#pragma unroll 1
      for (int byte = 0; byte < pitch - kVectorBytes; byte += kStepBytes) {
        uint32_t fragments[1][4];
        load_fragments(fragments[0], inputs + byte);
        multiply_step<T>(sums, fragments, [&](int filter, int half) {
          return filters + filter * pitch + byte + 16 * half;
        });
      }
      float values[16];
      gather_runs(values, sums);
#pragma unroll
      for (int i = 0; i < 16; ++i) values[i] = values[i] * scale[i % 8] + bias[i % 8];
      layer.activation.apply<T>(values);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int pixel = first + sums.row(0, half);
        if (pixel >= pixels_) continue;
        Run<T, 8>::rounded(values + 8 * half)
            .store(reinterpret_cast<T*>(shared_ + places()[pixel]) + first_filter_of_lane());
      }
    }
  }

 private:
  // For each input, where its result goes.
  __device__ int* places() const { return reinterpret_cast<int*>(shared_ + a_.layout.places_at); }

  __device__ void copy_run(int matrix_at, int row, int run, const T* source, bool exists) const {
    copy_global_to_shared<kVectorBytes>(
        shared_address(shared_) + matrix_at + row * a_.layout.input_pitch + run * kVectorBytes,
        source + run * kVectorWidth<T>, exists && run * kVectorWidth<T> < a_.conv.x.c);
  }

  const TiledArguments& a_;
  char* shared_;
  Pixel origin_;
  int top_, left_, width_, pixels_;
};

// A thread keeps the filters of two channels in registers, and applies them to strip after strip.
template <class T, int Size, int Stride, int Strip>
class StripFilter {
 public:
  __device__ StripFilter(const TiledArguments& a, int first_channel)
      : a_(a), channel_(first_channel + threadIdx.x % 16 * 2) {
    const int channels = a.conv.groups, channel = min(channel_, channels - 2);
    const auto* weights = static_cast<const Weights*>(a.depthwise.weights) + channel / 2;
#pragma unroll
    for (int tap = 0; tap < Size * Size; ++tap) packed_[tap] = weights[tap * (channels / 2)];
    scale_ = *reinterpret_cast<const float2*>(a.depthwise.table + channel);
    bias_ = *reinterpret_cast<const float2*>(a.depthwise.table + channels + channel);
    if constexpr (kIsByte<T>) {
      const int2 bias = *reinterpret_cast<const int2*>(a.conv.epilogue.bytes.bias + channel);
      integer_bias_ = {float(bias.x), float(bias.y)};
    }
  }

  __device__ int channel() const { return channel_; }

  // Calls `take(values, strip, first pixel)`, with scale and bias applied, for those in the image.
  template <class Take>
  __device__ void for_each_strip(const char* patch, Pixel corner, const Take& take) const {
    const Image& y = a_.conv.epilogue.y;
    float2 weights[Size * Size];
#pragma unroll
    for (int tap = 0; tap < Size * Size; ++tap) {
      if constexpr (kIsByte<T>)
        weights[tap] = {float(packed_[tap].x), float(packed_[tap].y)};
      else
        weights[tap] = widened<T>(packed_[tap]);
    }
#pragma unroll 1
    for (int strip = threadIdx.x / 16; strip < a_.strips; strip += blockDim.x / 16) {
      const auto [across, row] = a_.rows.divide(strip);
      const Pixel first{corner.n, corner.h + row, corner.w + across * Strip};
      if (first.h >= y.h || first.w >= y.w) continue;
      const char* line = patch +
                         Stride * (row * a_.layout.patch_pitch + across * Strip * kChunkBytes) +
                         threadIdx.x % 16 * 4;
      float values[2 * Strip] = {};
#pragma unroll
      for (int r = 0; r < Size; ++r, line += a_.layout.patch_pitch) {
#pragma unroll
        for (int column = 0; column < (Strip - 1) * Stride + Size; ++column) {
          const float2 x =
              widened<Stored>(*reinterpret_cast<const uint32_t*>(line + column * kChunkBytes));
#pragma unroll
          for (int i = 0; i < Strip; ++i) {
            const int s = column - i * Stride;
            if (s < 0 || s >= Size) continue;
            values[2 * i] += x.x * weights[r * Size + s].x;
            values[2 * i + 1] += x.y * weights[r * Size + s].y;
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * Strip; i += 2) {
        if constexpr (kIsByte<T>) values[i] += integer_bias_.x, values[i + 1] += integer_bias_.y;
        values[i] = values[i] * scale_.x + bias_.x;
        values[i + 1] = values[i + 1] * scale_.y + bias_.y;
      }
      take(values, strip, first);
    }
  }

 private:
  using Stored = std::conditional_t<kIsByte<T>, __half, T>;
  using Weights = std::conditional_t<kIsByte<T>, char2, uint32_t>;  // Of two channels.

  const TiledArguments& a_;
  int channel_;
  Weights packed_[Size * Size];
  float2 scale_, bias_, integer_bias_;
};

// The 1x1 layer after the depthwise one, whose results lie strip after strip.
template <class T>
class Projection {
  using Sums = WarpSums<TiledLayout::kPixelsPerWarp, DepthwiseBlock::kMaxProjectedFilters>;
  using Words = Run<uint32_t, 4>;

 public:
  // Waits for the results. Any order of the depth gives the same sums, so a lane takes 16 adjacent
  // bytes of both operands as its share of two steps.
  __device__ void add_chunk(const TiledArguments& a, const char* results, int first_channel) {
    const int lane = threadIdx.x % 32, channel = first_channel + lane % 4 * 8;
    Words filters[Sums::kColumnTiles];
#pragma unroll
    for (int j = 0; j < Sums::kColumnTiles; ++j) {
      const int filter = filter_of_column(8 * j + lane / 4);
      const T* source =
          static_cast<const T*>(a.block.projection) + filter * a.conv.groups + channel;
      filters[j] = Words::load_or_zero(reinterpret_cast<const uint32_t*>(source),
                                       filter < a.conv.epilogue.y.c && channel < a.conv.groups);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Sums::kRowTiles; ++i) {
      const auto read = [&](int half) {
        const char* run = results + pixel(i, half) * kChunkBytes + lane % 4 * kVectorBytes;
        return Words::load_or_zero(reinterpret_cast<const uint32_t*>(run), channel < a.conv.groups);
      };
      const Words upper = read(0), lower = read(1);
#pragma unroll
      for (int word = 0; word < 4; word += 2) {
        const uint32_t pixels[] = {upper.element[word], lower.element[word],
                                   upper.element[word + 1], lower.element[word + 1]};
#pragma unroll
        for (int j = 0; j < Sums::kColumnTiles; ++j) {
          multiply_add<T>(sums_.tile[i][j], pixels, filters[j].element[word],
                          filters[j].element[word + 1]);
        }
      }
    }
  }

  // Where the blocks of a cluster have divided the chunks, each warp's totals end up in one of
  // them. Says whether that is this one. Afterwards, call leave_cluster.
  __device__ bool add_cluster_sums(char* shared) {
    const bool is_finisher = threadIdx.x / 32 % gridDim.y == blockIdx.y;
#if __CUDA_ARCH__ >= 900
    constexpr int kFours = Sums::kRowTiles * Sums::kColumnTiles;
    const auto cluster = cooperative_groups::this_cluster();
    const auto four = [&](int i) -> float (&)[4] {
      return sums_.tile[i / Sums::kColumnTiles][i % Sums::kColumnTiles];
    };
    float4* own = reinterpret_cast<float4*>(shared) + threadIdx.x;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kFours; ++i)
      own[i * blockDim.x] = {four(i)[0], four(i)[1], four(i)[2], four(i)[3]};
    cluster.sync();
#pragma unroll 2
    for (int other = 1; other < (is_finisher ? gridDim.y : 0); ++other) {
      const float4* theirs = cluster.map_shared_rank(own, other - (other <= blockIdx.y));
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        const float4 part = theirs[i * blockDim.x];
        four(i)[0] += part.x, four(i)[1] += part.y, four(i)[2] += part.z, four(i)[3] += part.w;
      }
    }
    cluster.barrier_arrive();
#endif
    return is_finisher;
  }

  template <int Strip>
  __device__ void finish(const TiledArguments& a, Pixel corner) const {
    constexpr int kRows = 2 * Sums::kRowTiles;
    const Image& y = a.conv.epilogue.y;
    if (first_filter_of_lane() >= y.c) return;
    Pixel pixels[kRows];
    bool exists[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int index = pixel(i / 2, i % 2);
      const auto [across, row] = a.rows.divide(index / Strip);
      pixels[i] = {corner.n, corner.h + row, corner.w + across * Strip + index % Strip};
      exists[i] = index / Strip < a.strips && y.contains(pixels[i].h, pixels[i].w);
    }
    float values[8 * kRows];
    gather_runs(values, sums_);
    a.conv.epilogue.finish<T>(values, pixels, exists, first_filter_of_lane(), VectorAccess<8>{});
  }

 private:
  static __device__ int pixel(int tile, int half) {
    return threadIdx.x / 32 * TiledLayout::kPixelsPerWarp + Sums::row(tile, half);
  }

  Sums sums_;
};

}  // namespace convpack::cuda
