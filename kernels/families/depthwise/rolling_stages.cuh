// The steps of the rolling kernel. Of each four lanes, each has one of the block's pieces, and all
// have the same two channels of the warp's chunk.
#pragma once

#include "kernels/families/depthwise/rolling.h"
#include "kernels/families/support/filter_order.cuh"
#include "kernels/families/support/pairs.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {

struct RollingArguments {
  Convolution conv;
  DepthwiseBlock block;
  InnerLayer depthwise;
  RollingLayout layout;
  PixelIndexer piece_indexer;
  Sweep sweep;
  Divisor chunk_groups, runs, result_runs;
};

// Those past the last lie below an image.
struct Piece {
  __device__ Piece(const RollingArguments& a, int number)
      : index(a.piece_indexer(min(number, a.layout.pieces - 1))),
        corner{index.n, number < a.layout.pieces ? index.h * a.layout.rows : a.conv.epilogue.y.h,
               index.w * a.layout.strip},
        origin(a.conv.window.origin(corner)) {}

  Pixel index, corner, origin;
};

// Into a line, for each row. A thread keeps to one column, and so has little to work out.
template <class T, int Columns>
__device__ void load_lines(const RollingArguments& a, uint32_t shared, int first_piece,
                           int first_channel) {
  constexpr int kPlaces = 8 * ceil_div(Columns, 2);
  const Image& x = a.conv.x;
#pragma unroll 1
  for (int item = threadIdx.x; item < kPlaces * a.layout.runs; item += blockDim.x) {
    const auto [place, run] = a.runs.divide(item);
    Pixel first = Piece(a, first_piece + place % 8 / 2).origin;
    first.w += place / 8 * 2 + place % 2;
    const int channel = first_channel + 8 * run;
    const int rows = channel < x.c && in_range(first.w, x.w) ? x.h : 0;
    int offset = x.offset(first) + channel;
    uint32_t target = shared + run * RollingLayout::line_bytes_for(Columns) + place * kVectorBytes;
#pragma unroll 2
    for (int row = first.h; row < first.h + a.layout.input_rows; ++row) {
      copy_global_to_shared<kVectorBytes, Fetch::kViaL1>(
          target, static_cast<const T*>(x.data) + offset, in_range(row, rows));
      target += a.layout.row_pitch, offset += x.stride_h;
    }
  }
  commit_copies();
}

// For each chunk and run, a matrix of the even filters and one of the odd ones.
template <class T>
__device__ void load_expansion(const RollingArguments& a, uint32_t shared, int first_filter) {
  const int count = a.layout.block_chunks * RollingLayout::kChunkChannels * a.layout.runs;
#pragma unroll 1
  for (int item = threadIdx.x; item < count; item += blockDim.x) {
    const auto [own, run] = a.runs.divide(item);
    const int filter = first_filter + own, matrix = (own / 16 * a.layout.runs + run) * 2 + own % 2;
    copy_global_to_shared<kVectorBytes, Fetch::kViaL1>(
        shared + a.layout.expansion_at + (matrix * 8 + own % 16 / 2) * kVectorBytes,
        static_cast<const T*>(a.block.expansion.weights) + filter * a.conv.x.c + 8 * run,
        filter < a.conv.groups && 8 * run < a.conv.x.c);
  }
}

// The 1x1 layer before the depthwise one. Its filters are the rows of the products, so that a
// lane's sums are the very inputs that it filters.
template <class T, int Columns>
class RowExpansion {
  static constexpr int kPairs = ceil_div(Columns, 2);
  static constexpr int kLineBytes = RollingLayout::line_bytes_for(Columns);
  static constexpr int kMatrixBytes = RollingLayout::kMatrixBytes;

 public:
  // `chunk` counts within the block.
  __device__ RowExpansion(const RollingArguments& a, uint32_t shared, int chunk, int channel)
      : a_(a) {
    const int lane = threadIdx.x % 32;
    filters_ = shared + a.layout.expansion_at + chunk * a.layout.runs * 2 * kMatrixBytes +
               lane * kVectorBytes;
    pixels_ = shared + lane / 8 % 2 * kLineBytes + (lane / 16 * 8 + lane % 8) * kVectorBytes;
    // Or else they are worked out again for each row.
    asm("" : "+r"(filters_), "+r"(pixels_));
    if (!a.layout.expands) return;
    scale_ = *reinterpret_cast<const float2*>(a.block.expansion.table + channel);
    bias_ = *reinterpret_cast<const float2*>(a.block.expansion.table + a.conv.groups + channel);
  }

  // `inside` has a bit for each column. The others have sums of zero, and get no bias.
  __device__ void compute(float (&x)[2 * Columns], int row, uint32_t inside) const {
    float sums[kPairs][4] = {};
    const uint32_t pixels = pixels_ + row * a_.layout.row_pitch;
    add_step(sums, filters_, pixels);
#pragma unroll 1
    for (int run = 2; run < a_.layout.runs; run += 2)
      add_step(sums, filters_ + run * 2 * kMatrixBytes, pixels + run * kLineBytes);
#pragma unroll
    for (int column = 0; column < Columns; ++column) {
      float &even = x[2 * column], &odd = x[2 * column + 1];
      even = sums[column / 2][column % 2], odd = sums[column / 2][2 + column % 2];
      if (inside & 1 << column) even = even * scale_.x + bias_.x, odd = odd * scale_.y + bias_.y;
    }
    a_.block.expansion.activation.template apply_common<T>(x);
  }

 private:
  static __device__ void add_step(float (&sums)[kPairs][4], uint32_t filters, uint32_t pixels) {
    uint32_t weights[4];
    load_fragments(weights, filters);
#pragma unroll
    for (int pair = 0; pair + 1 < kPairs; pair += 2) {
      uint32_t x[4];
      load_fragments(x, pixels + pair * kMatrixBytes);
      multiply_add<T>(sums[pair], weights, x[0], x[1]);
      multiply_add<T>(sums[pair + 1], weights, x[2], x[3]);
    }
    if constexpr (kPairs % 2 == 1) {
      uint32_t x[2];
      load_fragments(x, pixels + (kPairs - 1) * kMatrixBytes);
      multiply_add<T>(sums[kPairs - 1], weights, x[0], x[1]);
    }
  }

  const RollingArguments& a_;
  uint32_t filters_, pixels_;
  float2 scale_, bias_;
};

// Without an expansion, the lines hold the chunk's own channels.
template <class T, int Columns>
__device__ void read_row(float (&x)[2 * Columns], const char* lines, int chunk) {
  const int lane = threadIdx.x % 32;
  lines += (2 * chunk + lane / 16) * RollingLayout::line_bytes_for(Columns) +
           lane % 4 * 2 * kVectorBytes + lane / 4 % 4 * 4;
#pragma unroll
  for (int column = 0; column < Columns; ++column) {
    const float2 pair = widened<T>(
        *reinterpret_cast<const uint32_t*>(lines + (column / 2 * 8 + column % 2) * kVectorBytes));
    x[2 * column] = pair.x, x[2 * column + 1] = pair.y;
  }
}

// Takes the rows of x in turn, and keeps the sums of those rows of results that are under way.
template <class T, int Size, int Stride, int Strip>
class RollingFilter {
 public:
  static constexpr int kColumns = RollingLayout::columns_for(Size, Stride, Strip);

  __device__ RollingFilter(const RollingArguments& a, int channel)
      : starts_(a.layout.input_rows - Size + 1) {
    const int channels = a.conv.groups;
    const auto* weights = static_cast<const uint32_t*>(a.depthwise.weights) + channel / 2;
    const float2 scale = *reinterpret_cast<const float2*>(a.depthwise.table + channel);
    const float2 bias = *reinterpret_cast<const float2*>(a.depthwise.table + channels + channel);
    bias_[0] = bias.x, bias_[1] = bias.y;
#pragma unroll
    for (int tap = 0; tap < Size * Size; ++tap) {
      const float2 pair = widened<T>(weights[tap * (channels / 2)]);
      weights_[tap][0] = pair.x * scale.x, weights_[tap][1] = pair.y * scale.y;
    }
  }

  // Calls `take(values, row of results)` if this row of x completes one.
  template <class Take>
  __device__ void add_row(const float (&x)[2 * kColumns], int row, const Take& take) {
#pragma unroll
    for (int r = Size - 1; r >= 0; --r) {
      if ((row - r) % Stride != 0 || !in_range(row - r, starts_)) continue;
      float sums[2 * Strip];
#pragma unroll
      for (int i = 0; i < 2 * Strip; ++i) {
        sums[i] = r == 0 ? bias_[i % 2] : under_way_[max(r - 1, 0) / Stride][i];
#pragma unroll
        for (int s = 0; s < Size; ++s)
          sums[i] += x[2 * (i / 2 * Stride + s) + i % 2] * weights_[r * Size + s][i % 2];
      }
      if (r == Size - 1) {
        take(sums, (row - r) / Stride);
      } else {
#pragma unroll
        for (int i = 0; i < 2 * Strip; ++i) under_way_[min(r, Size - 2) / Stride][i] = sums[i];
      }
    }
  }

 private:
  int starts_;  // The rows of x, at which a window may start.
  float weights_[Size * Size][2], bias_[2];
  float under_way_[(Size - 1) / Stride][2 * Strip];
};

// The 1x1 layer after the depthwise one. In each plane of its input, the pieces take turns.
template <class T, int Strip>
class PieceProjection {
  using Sums = WarpSums<32, DepthwiseBlock::kMaxProjectedFilters>;
  static constexpr int kPieces = RollingLayout::kPieces;
  static constexpr int kLineBytes = RollingLayout::kProjectionLineBytes;

 public:
  __device__ PieceProjection(const RollingArguments& a, char* shared) : a_(a), shared_(shared) {}

  __device__ void load_filters() const {
    const int count = DepthwiseBlock::kMaxProjectedFilters * a_.result_runs.value();
#pragma unroll 1
    for (int item = threadIdx.x; item < count; item += blockDim.x) {
      const auto [column, run] = a_.result_runs.divide(item);
      const int filter = filter_of_column(column);
      copy_global_to_shared<kVectorBytes, Fetch::kViaL1>(
          shared_address(shared_) + a_.layout.projection_at + run * kLineBytes +
              column * kVectorBytes,
          static_cast<const T*>(a_.block.projection) + filter * a_.conv.groups + 8 * run,
          filter < a_.conv.epilogue.y.c && 8 * run < a_.conv.groups);
    }
    // Nothing else writes the second half of the last chunk, if it has no channels.
    char* last = plane(a_.result_runs.value() - 1);
    const int bytes = a_.conv.groups % RollingLayout::kChunkChannels ? a_.layout.result_pitch : 0;
    for (int byte = threadIdx.x * kVectorBytes; byte < bytes; byte += blockDim.x * kVectorBytes)
      *reinterpret_cast<uint4*>(last + byte) = {};
  }

  __device__ void put(const float (&values)[2 * Strip], int row, int channel) const {
    char* first = plane(channel / 8) + (row * Strip * kPieces + threadIdx.x % 4) * kVectorBytes +
                  channel % 8 * sizeof(T);
#pragma unroll
    for (int i = 0; i < Strip; ++i) {
      *reinterpret_cast<uint32_t*>(first + i * kPieces * kVectorBytes) =
          narrowed<T>(values[2 * i], values[2 * i + 1]);
    }
  }

  __device__ void finish(int first_piece, int warp) const {
    constexpr int kRows = 2 * Sums::kRowTiles;
    const Image& y = a_.conv.epilogue.y;
    const int lane = threadIdx.x % 32, places = a_.layout.rows * Strip;
    const Pixel corner = Piece(a_, first_piece + lane / 4 % kPieces).corner;
#pragma unroll 1
    for (int first = 32 * warp; first < kPieces * places; first += blockDim.x) {
      Sums sums;
      multiply(sums, first);
      if (first_filter_of_lane() >= y.c) continue;
      Pixel pixels[kRows];
      bool exists[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const unsigned place = (first + Sums::row(i / 2, i % 2)) / kPieces;
        pixels[i] = {corner.n, corner.h + int(place / Strip), corner.w + int(place % Strip)};
        exists[i] = place < places && y.contains(pixels[i].h, pixels[i].w);
      }
      float values[8 * kRows];
      gather_runs(values, sums);
      a_.conv.epilogue.template finish<T>(values, pixels, exists, first_filter_of_lane(),
                                          VectorAccess<8>{});
    }
  }

 private:
  __device__ char* plane(int run) const {
    return shared_ + a_.layout.results_at + run * a_.layout.result_pitch;
  }

  __device__ void multiply(Sums& sums, int first) const {
    const int lane = threadIdx.x % 32;
    uint32_t pixels = shared_address(plane(lane / 16)) + (first + lane % 16) * kVectorBytes;
    uint32_t filters = shared_address(shared_) + a_.layout.projection_at;
#pragma unroll 2
    for (int chunk = 0; chunk < a_.layout.chunks; ++chunk) {
      uint32_t fragments[Sums::kRowTiles][4];
#pragma unroll
      for (int i = 0; i < Sums::kRowTiles; ++i)
        load_fragments(fragments[i], pixels + 16 * i * kVectorBytes);
      multiply_step<T>(sums, fragments, [&](int filter, int half) {
        return filters + half * kLineBytes + filter * kVectorBytes;
      });
      pixels += 2 * a_.layout.result_pitch, filters += 2 * kLineBytes;
    }
  }

  const RollingArguments& a_;
  char* shared_;
};

}  // namespace convpack::cuda
