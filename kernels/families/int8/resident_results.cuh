// From a lane's sums to memory, in the resident kernel. The filters reach the tensor cores in an
// order that gives a lane adjacent channels, so residuals and results need no shared memory.
#pragma once

#include "kernels/families/gemm_sm90/ptx.cuh"
#include "kernels/families/int8/resident.h"

namespace convpack::cuda {

// The two pixels that a lane has sums of.
struct LaneRows {
  int pixel[2];     // In the list of all, or negative if there is no such pixel.
  int overhang[2];  // See Overhangs.
};

// A group's filters are finished in parts. Within a part, each row of the tables has the first four
// filters of every lane, then their next four, and so on.
template <int Filters>
class ResidentResults {
 public:
  static constexpr int kPartFilters = std::min(Filters, 64), kParts = Filters / kPartFilters;
  static constexpr int kWidth = kPartFilters / 4, kWords = kWidth / 4;  // Of a lane's run.

  static __device__ int filter_of_column(int column) {
    return column / kPartFilters * kPartFilters + column % 8 / 2 * kWidth +
           column % kPartFilters / 8 * 2 + column % 2;
  }

  static __device__ int filter_of_entry(int entry) {
    return entry / kPartFilters * kPartFilters + entry % 16 / 4 * kWidth +
           entry % kPartFilters / 16 * 4 + entry % 4;
  }

  __device__ ResidentResults(const Epilogue& epilogue, const ResidentLayout& layout,
                             const char* memory, int y_pitch, int residual_pitch)
      : epilogue_(epilogue),
        tables_(memory + layout.tables_at + lane() * 16),
        lookup_(shared_address(memory) + layout.lookup_at),
        table_rows_(layout.table_rows),
        first_filter_(blockIdx.x * layout.groups * Filters + lane() * kWidth),
        y_pitch_(y_pitch),
        residual_pitch_(residual_pitch) {}

  __device__ void load_residuals(const LaneRows& rows, int group) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) load_residuals(rows, group, part);
  }

  // They start from the integer biases.
  __device__ void start_sums(int (&sums)[Filters / 2], const LaneRows& rows, int group) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const char* biases = table(group, 2 + rows.overhang[row]);
#pragma unroll
      for (int j = 0; j < Filters / 8; ++j) {
        const int2 two = *reinterpret_cast<const int2*>(biases + j / 2 * 64 + j % 2 * 8);
        sums[4 * j + 2 * row] = two.x, sums[4 * j + 2 * row + 1] = two.y;
      }
    }
  }

  // The residuals of the next group and its rows take the place of those that are used up.
  __device__ void finish(const int (&sums)[Filters / 2], const LaneRows& rows, int group,
                         const LaneRows& next_rows, int next_group) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      float values[2 * kWidth];
      scale(values, sums + part * 2 * kWidth, table(group, 0) + part * kPartFilters * 4);
      epilogue_.bytes.round_inner(values);
      if (epilogue_.residual_place == Residual::kBefore) add_residuals(values, part);
      epilogue_.activation.apply(values);
      if (epilogue_.residual_place == Residual::kAfter) add_residuals(values, part);
      load_residuals(next_rows, next_group, part);
      store(values, rows, filter(group, part));
    }
  }

 private:
  using Words = Run<uint32_t, kWords>;

  static __device__ int lane() { return threadIdx.x % 4; }

  __device__ int filter(int group, int part) const {
    return first_filter_ + group * Filters + part * kPartFilters;
  }

  __device__ const char* table(int group, int row) const {
    return tables_ + (group * table_rows_ + row) * Filters * 4;
  }

  __device__ void scale(float (&values)[2 * kWidth], const int* sums, const char* scales) const {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const float* four = reinterpret_cast<const float*>(scales) + 16 * word;
      const auto scale = Run<float, 4>::load(four), bias = Run<float, 4>::load(four + Filters);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = i / 2 % 2, own = i / 4 * 2 + i % 2;
        values[row * kWidth + 4 * word + own] = sums[8 * word + i] * scale[own] + bias[own];
      }
    }
  }

  __device__ void load_residuals(const LaneRows& rows, int group, int part) {
    if (epilogue_.residual_place == Residual::kNone) return;
    const int own = filter(group, part);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      load_with_line_if(rows.pixel[row] >= 0 && own < epilogue_.y.c, residuals_[part][row],
                        static_cast<const char*>(epilogue_.residual.data) +
                            (rows.pixel[row] * residual_pitch_ + own));
    }
  }

  __device__ void add_residuals(float (&values)[2 * kWidth], int part) const {
#pragma unroll
    for (int i = 0; i < 2 * kWidth; ++i)
      values[i] += epilogue_.bytes.addend(residuals_[part][i / kWidth][i % kWidth / 4], i % 4);
  }

  __device__ void store(float (&values)[2 * kWidth], const LaneRows& rows, int filter) const {
    const Requantization& bytes = epilogue_.bytes;
    alignas(Words) uint32_t words[2 * kWords];
    bytes.to_steps(values);
    Requantization::saturate(words, values);
    if (bytes.lookup != nullptr) {
#pragma unroll
      for (uint32_t& word : words) {
        const auto at = [&](int index) { return looked_up(lookup_, word, index); };
        word = __byte_perm(at(0) + 256 * at(1), at(2) + 256 * at(3), 0x5410);
      }
    } else if (bytes.sign_bit != 0) {
#pragma unroll
      for (uint32_t& word : words) word ^= 0x80808080;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      char* target = static_cast<char*>(epilogue_.y.data) + (rows.pixel[row] * y_pitch_ + filter);
      Words::load(words + row * kWords)
          .store_if(rows.pixel[row] >= 0 && filter < epilogue_.y.c,
                    reinterpret_cast<uint32_t*>(target));
    }
  }

  // The next group's part of the line then waits in L2.
  static __device__ void load_with_line_if(bool exists, uint32_t (&words)[kWords],
                                           const char* source) {
    if constexpr (kWords == 4) {
      asm volatile(
          "{ .reg .pred exists; setp.ne.b32 exists, %5, 0;"
          "@exists ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
          : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
          : "l"(source), "r"(int{exists})
          : "memory");
    } else {
      asm volatile(
          "{ .reg .pred exists; setp.ne.b32 exists, %3, 0;"
          "@exists ld.global.L1::no_allocate.L2::128B.v2.b32 {%0, %1}, [%2]; }"
          : "+r"(words[0]), "+r"(words[1])
          : "l"(source), "r"(int{exists})
          : "memory");
    }
  }

  const Epilogue& epilogue_;
  const char* tables_;
  uint32_t lookup_;
  int table_rows_, first_filter_, y_pitch_, residual_pitch_;
  uint32_t residuals_[kParts][2][kWords] = {};
};

}  // namespace convpack::cuda
