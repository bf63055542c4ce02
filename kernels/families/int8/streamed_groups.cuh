// From a warp's pixels to its results, for one group of filters at a time.
#pragma once

#include "kernels/families/int8/streamed_loads.cuh"

namespace convpack::cuda {

// A warp's results, which take the place of its residuals. Passing them through shared memory turns
// a lane's 8 bytes of each of 8 rows into whole lines.
class WarpRows {
 public:
  __device__ WarpRows(const StreamArguments& a, char* shared, int first_filter, int filters)
      : a_(a),
        rows_(shared + a.layout.rows_at +
              threadIdx.x / 32 * StreamLayout::kPixels * a.layout.row_pitch),
        first_filter_(first_filter),
        filters_(filters) {}

  __device__ char* of_lane() const {
    return rows_ + threadIdx.x % 32 / 4 * a_.layout.row_pitch + first_filter_of_lane();
  }

  __device__ void load_residuals(int first_pixel) const {
    const char* source = static_cast<const char*>(a_.conv.epilogue.residual.data) +
                         first_pixel * a_.residual_pitch + first_filter_;
    for_each_piece(first_pixel, [&](auto piece, char* own, int row, int byte) {
      copy_global_to_shared<sizeof piece>(shared_address(own),
                                          source + (row * a_.residual_pitch + byte), true);
    });
    commit_copies();
  }

  __device__ void store(int first_pixel) const {
    char* target =
        static_cast<char*>(a_.conv.epilogue.y.data) + first_pixel * a_.y_pitch + first_filter_;
    __syncwarp();
    for_each_piece(first_pixel, [&](auto piece, char* own, int row, int byte) {
      using Piece = decltype(piece);
      *reinterpret_cast<Piece*>(target + (row * a_.y_pitch + byte)) =
          *reinterpret_cast<const Piece*>(own);
    });
    __syncwarp();
  }

 private:
  template <class Function>
  __device__ void for_each_piece(int first_pixel, const Function& function) const {
    const auto each = [&](auto piece) {
      const int end = min(StreamLayout::kPixels, a_.pixels - first_pixel) * a_.pieces.value();
#pragma unroll 2
      for (int item = threadIdx.x % 32; item < end; item += 32) {
        const auto [row, index] = a_.pieces.divide(item);
        const int byte = index * sizeof piece;
        if (byte < filters_) function(piece, rows_ + row * a_.layout.row_pitch + byte, row, byte);
      }
    };
    a_.piece_bytes == kVectorBytes ? each(uint4{}) : each(uint2{});
  }

  const StreamArguments& a_;
  char* rows_;
  int first_filter_, filters_;
};

struct GroupSums : WarpSums<StreamLayout::kPixels, StreamLayout::kFilters, int> {
  // They start from the integer biases.
  __device__ explicit GroupSums(const char* group) {
#pragma unroll
    for (int j = 0; j < kColumnTiles; ++j) {
      const int4 bias = reinterpret_cast<const int4*>(group)[4 * j + threadIdx.x % 4];
#pragma unroll
      for (auto& row : tile)
        row[j][0] = bias.x, row[j][1] = bias.y, row[j][2] = bias.z, row[j][3] = bias.w;
    }
  }

  template <class T>
  __device__ void add_step(const uint32_t (&pixels)[kRowTiles][4], const char* group, int step) {
#pragma unroll
    for (int j = 0; j < kColumnTiles; j += 2) {
      const uint4 words = reinterpret_cast<const uint4*>(
          group + StreamLayout::kTableBytes)[64 * step + 16 * j + threadIdx.x % 32];
      uint32_t filters[] = {words.x, words.y, words.z, words.w};
      multiply_by_sixteen<T>(*this, j, pixels, filters);
    }
  }
};

template <bool Lean>
__device__ __forceinline__ void finish_group(const StreamArguments& a, const GroupSums& sums,
                                             const char* group, char* results) {
  const Epilogue& epilogue = a.conv.epilogue;
  const auto run = [&](int row) -> uint2& {
    return *reinterpret_cast<uint2*>(results + 8 * row * a.layout.row_pitch);
  };
  const float* table = reinterpret_cast<const float*>(group + StreamLayout::kTableBytes / 2) +
                       first_filter_of_lane();
  const auto scale = Run<float, 8>::load(table),
             bias = Run<float, 8>::load(table + StreamLayout::kFilters);
  float values[8 * kStreamRows];
  gather_runs(values, sums);
#pragma unroll
  for (int i = 0; i < 8 * kStreamRows; ++i) values[i] = values[i] * scale[i % 8] + bias[i % 8];
  if constexpr (Lean) {
    epilogue.activation.apply_lean(values);
  } else {
    epilogue.bytes.round_inner(values);
    if (epilogue.residual_place != Residual::kNone) {
#pragma unroll
      for (int row = 0; row < kStreamRows; ++row) {
        const uint2 addends = run(row);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          values[8 * row + i] += epilogue.bytes.addend(i < 4 ? addends.x : addends.y, i % 4);
      }
    }
    epilogue.activation.apply(values);
  }
  uint32_t words[2 * kStreamRows];
  epilogue.bytes.pack(words, values);
#pragma unroll
  for (int row = 0; row < kStreamRows; ++row) run(row) = {words[2 * row], words[2 * row + 1]};
}

}  // namespace convpack::cuda
