// Pools of bytes and 16-bit floats with no dilation. A thread has 16 bytes of a pixel, and compares
// them as they are packed.
#include "kernels/families/pool/packed.h"
#include "kernels/families/support/for_each_output.cuh"
#include "kernels/families/support/pairs.cuh"

namespace convpack::cuda {
namespace {

using Words = Run<uint32_t, 4>;

template <class T>
struct Largest {
  static constexpr bool kIsMean = false;

  __device__ void include(const Words& words) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      largest.element[i] =
          as_bits(__hmax2_nan(as_pair<T>(largest.element[i]), as_pair<T>(words.element[i])));
  }

  __device__ void include(const Largest& other) { include(other.largest); }
  __device__ Words result(int) const { return largest; }

  Words largest = Words::filled(std::is_same_v<T, __half> ? 0xfc00fc00 : 0xff80ff80);
};

// The larger of two 16-bit numbers has the larger high byte.
template <class T>
struct LargestBytes {
  static constexpr bool kIsMean = false;
  static constexpr uint32_t kLowest = std::is_signed_v<T> ? 0x80008000 : 0;

  __device__ void include(const Words& words) {
    LargestBytes other{words, words};
#pragma unroll
    for (uint32_t& word : other.even.element) word <<= 8;
    include(other);
  }

  __device__ void include(const LargestBytes& other) {
    const auto larger_pair = [](uint32_t a, uint32_t b) {
      return std::is_signed_v<T> ? __vmaxs2(a, b) : __vmaxu2(a, b);
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      even.element[i] = larger_pair(even.element[i], other.even.element[i]);
      odd.element[i] = larger_pair(odd.element[i], other.odd.element[i]);
    }
  }

  __device__ Words result(int) const {
    Words words;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words.element[i] = __byte_perm(even.element[i], odd.element[i], 0x7351);
    return words;
  }

  Words even = Words::filled(kLowest), odd = even;
};

template <class T>
struct Mean {
  static constexpr bool kIsMean = true;

  __device__ void include(const Words& words) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = widened<T>(words.element[i]);
      sums[2 * i] += pair.x, sums[2 * i + 1] += pair.y;
    }
  }

  __device__ void include(const Mean& other) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += other.sums[i];
  }

  __device__ Words result(int count) const {
    const float share = 1.f / count;
    Words words;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words.element[i] = narrowed<T>(sums[2 * i] * share, sums[2 * i + 1] * share);
    return words;
  }

  float sums[8] = {-0.f, -0.f, -0.f, -0.f, -0.f, -0.f, -0.f, -0.f};  // So that adding is no work.
};

template <class T>
__device__ uint32_t* words_at(const Image& image, Pixel pixel, int channel) {
  return reinterpret_cast<uint32_t*>(image.at<T>(pixel, channel));
}

// Any window. A tap outside the image moves to the nearest one inside.
template <class T, class Total>
struct LargestOutput {
  Pooling pool;

  __device__ void operator()(Pixel pixel, int channel) const {
    constexpr int kGroup = 3;
    const Image& x = pool.x;
    const Pixel origin = pool.window.origin(pixel);
    const int last_row = min(origin.h + pool.window.h.size, x.h) - 1;
    const int last_column = min(origin.w + pool.window.w.size, x.w) - 1;
    Total total;
    for (int row = max(origin.h, 0); row <= last_row; row += kGroup) {
      for (int column = max(origin.w, 0); column <= last_column; column += kGroup) {
#pragma unroll
        for (int i = 0; i < kGroup * kGroup; ++i) {
          const Pixel source{pixel.n, min(row + i / kGroup, last_row),
                             min(column + i % kGroup, last_column)};
          total.include(Words::load(words_at<T>(x, source, channel)));
        }
      }
    }
    total.result(1).store(words_at<T>(pool.y, pixel, channel));
  }
};

// Square windows at stride 1, one below another. They share the totals of their rows.
template <class T, class Total, int Size>
struct OutputColumn {
  static constexpr int kRows = 4;

  Pooling pool;

  __device__ void operator()(Pixel piece, int channel) const {
    const Image& x = pool.x;
    const Pixel first{piece.n, piece.h * kRows, piece.w}, origin = pool.window.origin(first);
    Total rows[kRows + Size - 1];
#pragma unroll
    for (int i = 0; i < (kRows + Size - 1) * Size; ++i) {
      const int h = origin.h + i / Size, w = origin.w + i % Size;
      const Pixel nearest{piece.n, max(min(h, x.h - 1), 0), max(min(w, x.w - 1), 0)};
      rows[i / Size].include(Words::load_or_zero(words_at<T>(x, nearest, channel),
                                                 !Total::kIsMean || x.contains(h, w)));
    }
    const auto taps = [&](int start, int size) {
      return pool.count_padding ? Size : min(start + Size, size) - max(start, 0);
    };
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int below = 1; below < Size; ++below) rows[i].include(rows[i + below]);
      rows[i]
          .result(taps(origin.h + i, x.h) * taps(origin.w, x.w))
          .store_if(first.h + i < pool.y.h,
                    words_at<T>(pool.y, {first.n, first.h + i, first.w}, channel));
    }
  }
};

template <class T, class Total, int Size>
bool launch_columns(const Pooling& pooling, const Queue& queue) {
  using Column = OutputColumn<T, Total, Size>;
  const auto& [h, w] = pooling.window;
  if (!pooling.window.is_square(Size, 1) ||
      std::max({h.pad_before, h.pad_after, w.pad_before, w.pad_after}) >= Size) {
    return false;
  }
  Image pieces = pooling.y;
  pieces.h = ceil_div(pieces.h, Column::kRows);
  for_each_output(pieces, kVectorWidth<T>, Column{pooling}, queue);
  return true;
}

template <class T, class Total>
void launch_largest(const Pooling& pooling, const Queue& queue) {
  if (!launch_columns<T, Total, 3>(pooling, queue) && !launch_columns<T, Total, 5>(pooling, queue))
    for_each_output(pooling.y, kVectorWidth<T>, LargestOutput<T, Total>{pooling}, queue);
}

}  // namespace

bool launch_packed_pool(const Pooling& pooling, const Queue& queue) {
  const DataType type = pooling.type;
  if (size_of(type) > 2 || !pooling.x.has_runs_of(kVectorBytes, type) ||
      !pooling.y.has_runs_of(kVectorBytes, type) || pooling.window.h.dilation > 1 ||
      pooling.window.w.dilation > 1 || pooling.x.pixels() == 0) {
    return false;
  }
  bool is_launched = true;
  const auto launch_for = [&](auto element) {
    using T = decltype(element);
    if constexpr (kIsByte<T>) {
      launch_largest<T, LargestBytes<T>>(pooling, queue);
    } else if (pooling.reduction == Reduction::kMax) {
      launch_largest<T, Largest<T>>(pooling, queue);
    } else {
      is_launched = launch_columns<T, Mean<T>, 3>(pooling, queue);
    }
  };
  is_half(type) ? with_half_type(type, launch_for) : with_byte_type(type, launch_for);
  return is_launched;
}

}  // namespace convpack::cuda
