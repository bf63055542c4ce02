// A block's sums on their way out. Passing them through shared memory lets each thread
// finish whole 16-byte runs, whatever order the sums were computed in.
#pragma once

#include "kernels/families/support/sizes.h"
#include "kernels/problem/epilogue.h"

namespace convpack::cuda {

// Rows are pixels and columns are channels.
template <int Rows, int Columns, int Threads, class Sum = float>
class StagedTile {
 public:
  using Two = std::conditional_t<std::is_same_v<Sum, int>, int2, float2>;
  using Four = std::conditional_t<std::is_same_v<Sum, int>, int4, float4>;

  static constexpr int kPitch = Columns + kStagedPadding;
  static constexpr int kBytes = staged_bytes(Rows, Columns);

  __device__ explicit StagedTile(void* shared) : sums_(static_cast<Sum*>(shared)) {}

  // Groups of four columns stay adjacent, and alternate between the halves of a row, so that
  // threads which read eight each meet no bank conflicts.
  __device__ Sum* position(int row, int column) const {
    return sums_ + row * kPitch + column / 4 % 2 * (Columns / 2 + 4) + column / 8 * 4 + column % 4;
  }

  template <class Sums>
  __device__ void put(const Sums& sums, int first_row, int first_column) const {
#pragma unroll
    for (int i = 0; i < Sums::kRowTiles; ++i) {
#pragma unroll
      for (int j = 0; j < Sums::kColumnTiles; ++j) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          *reinterpret_cast<Two*>(
              position(first_row + Sums::row(i, half), first_column + Sums::column(j))) = {
              sums.tile[i][j][2 * half], sums.tile[i][j][2 * half + 1]};
        }
      }
    }
  }

  // The part of the tile to store, and where its first column goes.
  struct Span {
    int first_row, end_row, columns, first_channel;
  };

  // `pixel_of(row)` may give a pixel beyond the output's right edge, which is then skipped.
  template <class T, class PixelOf>
  __device__ void finish(const Epilogue& epilogue, bool vectors, Span span,
                         PixelOf pixel_of) const {
    if (vectors) {
      finish_vectors<T>(epilogue, span, pixel_of);
    } else {
      finish_strided<T>(epilogue, span, pixel_of);
    }
  }

 private:
  template <int Width>
  __device__ void get(Sum* values, int row, int column) const {
#pragma unroll
    for (int i = 0; i < Width; i += 4) {
      const Four four = *reinterpret_cast<const Four*>(position(row, column + i));
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  }

  template <class T, class PixelOf>
  __device__ void finish_vectors(const Epilogue& epilogue, Span span, PixelOf pixel_of) const {
    constexpr int kWidth = kRunWidth<T>, kLanes = Columns / kWidth, kRowStep = Threads / kLanes;
    constexpr int kBatch = Rows / kRowStep < 4 ? Rows / kRowStep : 4;
    static_assert(kBatch > 0, "more threads than runs");
    const int column = threadIdx.x % kLanes * kWidth;
    if (column >= span.columns) return;
#pragma unroll 1
    for (int first = span.first_row + threadIdx.x / kLanes; first < span.end_row;
         first += kBatch * kRowStep) {
      Sum values[kBatch * kWidth];
      Pixel pixels[kBatch];
      bool exists[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * kRowStep;
        pixels[i] = pixel_of(row);
        exists[i] = row < span.end_row && pixels[i].w < epilogue.y.w;
        get<kWidth>(values + i * kWidth, min(row, span.end_row - 1), column);
      }
      epilogue.finish<T>(values, pixels, exists, span.first_channel + column,
                         VectorAccess<kWidth>{});
    }
  }

  template <class T, class PixelOf>
  __device__ void finish_strided(const Epilogue& epilogue, Span span, PixelOf pixel_of) const {
    constexpr int kWidth = 8, kLanes = Columns / kWidth;
    // Neighbouring threads take whichever of pixels and channels are neighbours in memory.
    const bool channels_adjacent = epilogue.y.stride_c == 1;
#pragma unroll 1
    for (int item = threadIdx.x; item < Rows * kLanes; item += Threads) {
      const int row = channels_adjacent ? item / kLanes : item % Rows;
      const int column = (channels_adjacent ? item % kLanes : item / Rows) * kWidth;
      if (row < span.first_row || row >= span.end_row || column >= span.columns) continue;
      const Pixel pixels[] = {pixel_of(row)};
      if (pixels[0].w >= epilogue.y.w) continue;
      Sum values[kWidth];
      get<kWidth>(values, row, column);
      epilogue.finish<T>(values, pixels, {true}, span.first_channel + column,
                         StridedAccess<kWidth>{span.columns - column});
    }
  }

  Sum* sums_;
};

}  // namespace convpack::cuda
