// What the streamed kernel reads. Any order of the depth gives the same sums, so a lane takes 8
// adjacent bytes as its share of a step, or 16 as its share of two.
#pragma once

#include "kernels/families/int8/streamed.h"
#include "kernels/families/support/filter_order.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {

constexpr int kStreamRows = 4;  // Of a warp's pixels, that a lane has sums of.

struct StreamArguments {
  __device__ int depth_of(int step, int lane) const {
    return step < paired_steps ? step / 2 * 64 + lane % 4 * 16 + step % 2 * 8
                               : step * kStepBytes + lane % 4 * 8;
  }

  Convolution conv;
  StreamLayout layout;
  PixelIndexer indexer;
  Divisor window_columns;
  Sweep sweep;
  int depth, padded_depth, paired_steps, pixels;
  int x_pitch;  // Or 0, if the pixels that are read lie at uneven distances.
  int y_pitch, residual_pitch;
  bool prefetches;
  int piece_bytes;  // In which results and residuals move.
  Divisor pieces;   // Of a row of a warp's results.
};

// A group has its integer biases, each pair twice, as the tensor cores take them; its scales; its
// biases; and then its filters, by step, by 16 filters, by lane, by 8 filters.
inline __device__ void load_groups(const StreamArguments& a, char* groups, int first_filter) {
  const Epilogue& epilogue = a.conv.epilogue;
  const int i = threadIdx.x, lane = i / 2 % 32;
  const int own_filter = filter_of_column(i / 64 * 16 + i % 2 * 8 + lane / 4);
  const float* row = i < 32 ? reinterpret_cast<const float*>(epilogue.bytes.bias)
                            : epilogue.table + (i >= 48) * epilogue.y.c;
  const int column = i < 32 ? filter_of_column(i / 2 * 2) : i % 16 * 2;
  for (int group = 0; group < a.layout.groups; ++group, first_filter += StreamLayout::kFilters) {
    const uint32_t target = shared_address(groups) + group * a.layout.group_bytes + 8 * i;
    if (i < StreamLayout::kTableBytes / 8)
      copy_global_to_shared<8>(target, row + first_filter + column,
                               first_filter + column < epilogue.y.c);
    const int filter = first_filter + own_filter;
    for (int step = 0; step < a.layout.steps; ++step) {
      const int depth = a.depth_of(step, lane);
      copy_global_to_shared<8>(
          target + StreamLayout::kTableBytes + step * StreamLayout::kFilters * kStepBytes,
          static_cast<const char*>(a.conv.weights) + filter * a.conv.filter_stride + depth,
          filter < epilogue.y.c && depth < a.padded_depth);
    }
  }
  commit_copies();
}

// Each tap's offset in words, and its bits among those of the rows and the columns that exist.
inline __device__ void list_taps(const StreamArguments& a, int2* taps) {
  if (threadIdx.x >= StreamLayout::kTapBytes / sizeof(int2)) return;
  const auto [row, column] = a.window_columns.divide(threadIdx.x);
  taps[threadIdx.x] = row < a.conv.window.h.size ? int2{a.conv.x.offset({0, row, column}) / 4,
                                                        1 << row | 1 << 16 << column}
                                                 : int2{0, 1 << 15};
}

inline __device__ uint32_t bits_inside(int origin, int size) {
  const auto below = [](int end) { return (1u << min(max(end, 0), 15)) - 1; };
  return below(size - origin) & ~below(-origin);
}

template <int Steps>
struct Fragments {
  __device__ void put(int step, int row, uint32_t first, uint32_t second) {
    words[step][row / 2][row % 2] = first, words[step][row / 2][row % 2 + 2] = second;
  }

  uint32_t words[Steps][kStreamRows / 2][4];
};

template <int Steps>
__device__ void load_pixels(Fragments<Steps>& fragments, const StreamArguments& a, int first) {
  const char* rows[kStreamRows];
#pragma unroll
  for (int row = 0; row < kStreamRows; ++row) {
    const int pixel = min(first + 8 * row, a.pixels - 1);
    rows[row] = static_cast<const char*>(a.conv.x.data) +
                (a.x_pitch > 0 ? pixel * a.x_pitch
                               : a.conv.x.offset(a.conv.window.origin(a.indexer(pixel))));
  }
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    const int depth = a.depth_of(step, threadIdx.x);
    const bool is_paired = Steps > 1 && step < a.paired_steps;
    if (is_paired && step % 2 == 1) continue;
#pragma unroll
    for (int row = 0; row < kStreamRows; ++row) {
      if (is_paired) {
        const uint4 words = depth < a.depth
                                ? load_once(reinterpret_cast<const uint4*>(rows[row] + depth))
                                : uint4{};
        fragments.put(step, row, words.x, words.y);
        fragments.put((step | 1) % Steps, row, words.z, words.w);
      } else {
        const uint2 words = depth < a.depth
                                ? load_once(reinterpret_cast<const uint2*>(rows[row] + depth))
                                : uint2{};
        fragments.put(step, row, words.x, words.y);
      }
    }
  }
}

// From C++, the compiler makes three times as many instructions.
__device__ __forceinline__ uint4 load_unless(uint32_t is_missing, const char* start, int offset,
                                             uint4 otherwise) {
  asm volatile(
      "{ .reg .pred exists; .reg .b64 at; setp.eq.u32 exists, %4, 0; mad.wide.s32 at, %6, 4, %5;"
      "@exists ld.global.v4.u32 {%0, %1, %2, %3}, [at]; }"
      : "+r"(otherwise.x), "+r"(otherwise.y), "+r"(otherwise.z), "+r"(otherwise.w)
      : "r"(is_missing), "l"(start), "r"(offset)
      : "memory");
  return otherwise;
}

// The windows of a lane's pixels, for the taps that list_taps gives.
class LaneWindows {
 public:
  __device__ LaneWindows(const StreamArguments& a, int first)
      : padding_(0x01010101u * uint8_t(a.conv.epilogue.bytes.x_zero_point)) {
    const Image& x = a.conv.x;
#pragma unroll
    for (int row = 0; row < kStreamRows; ++row) {
      const Pixel origin = a.conv.window.origin(a.indexer(min(first + 8 * row, a.pixels - 1)));
      starts_[row] = x.at<const char>(origin, 0);
      missing_[row] = ~(bits_inside(origin.h, x.h) | bits_inside(origin.w, x.w) << 16);
    }
  }

  // Of four channels.
  __device__ uint32_t word(int row, int2 tap) const {
    uint32_t word = padding_;
    load_if<uint32_t>((missing_[row] & tap.y) == 0, word, starts_[row], tap.x);
    return word;
  }

  // Of 64 channels.
  __device__ Fragments<2> wide_tap(int2 tap) const {
    Fragments<2> fragments;
#pragma unroll
    for (int row = 0; row < kStreamRows; ++row) {
      const uint4 words =
          load_unless(missing_[row] & tap.y, starts_[row], tap.x + threadIdx.x % 4 * 4,
                      uint4{padding_, padding_, padding_, padding_});
      fragments.put(0, row, words.x, words.y);
      fragments.put(1, row, words.z, words.w);
    }
    return fragments;
  }

 private:
  const char* starts_[kStreamRows];
  uint32_t missing_[kStreamRows], padding_;
};

template <int Steps>
__device__ void load_taps(Fragments<Steps>& fragments, const StreamArguments& a, int first,
                          const int4* taps) {
  const LaneWindows windows(a, first);
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    if (step > Steps / 2 && step >= a.layout.steps) break;
    const int4 two = taps[4 * step + threadIdx.x % 4];
#pragma unroll
    for (int row = 0; row < kStreamRows; ++row)
      fragments.put(step, row, windows.word(row, {two.x, two.y}),
                    windows.word(row, {two.z, two.w}));
  }
}

// One thread asks for what lies in one range, while the previous kernel still runs.
inline __device__ void prefetch_groups(const StreamArguments& a, int first_filter, int filters) {
  const Epilogue& epilogue = a.conv.epilogue;
  if (a.conv.filter_stride == a.padded_depth && is_aligned(a.conv.weights, kVectorBytes))
    prefetch_range_to_l2(static_cast<const char*>(a.conv.weights) + first_filter * a.padded_depth,
                         filters * a.padded_depth);
  prefetch_range_to_l2(epilogue.bytes.bias + first_filter, filters * sizeof(int));
  for (int row = 0; row < 2; ++row)
    prefetch_range_to_l2(epilogue.table + row * epilogue.y.c + first_filter,
                         filters * sizeof(float));
}

}  // namespace convpack::cuda
