// A batch of images in any layout, and the ways to address it.
#pragma once

#include <tuple>
#include <type_traits>

#include "kernels/problem/divisor.h"

namespace convpack {

constexpr int kVectorBytes = 16;

// Kernels index with ints. The margin lets them count past the end of a partial tile.
constexpr int64_t kMaxElements = (int64_t{1} << 31) - 1 - (1 << 24);

template <class T>
constexpr int kVectorWidth = kVectorBytes / sizeof(T);

// The channels that a thread finishes at once. Sixteen bytes' sums would take too many registers.
template <class T>
constexpr int kRunWidth = kIsByte<T> ? 8 : kVectorWidth<T>;

constexpr int run_bytes(DataType type) { return size_of(type) == 1 ? 8 : kVectorBytes; }

CONVPACK_PORTABLE bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

struct Pixel {
  int n, h, w;
};

// Strides count elements, and are 0 on an axis of one element, which therefore broadcasts.
// Every offset fits an int: larger batches are cut into pieces.
struct Image {
  void* data = nullptr;
  int n = 1, c = 1, h = 1, w = 1;
  int stride_n = 0, stride_c = 0, stride_h = 0, stride_w = 0;

  bool operator==(const Image& other) const {
    const auto fields = [](const Image& own) {
      return std::tie(own.data, own.n, own.c, own.h, own.w, own.stride_n, own.stride_c,
                      own.stride_h, own.stride_w);
    };
    return fields(*this) == fields(other);
  }

  CONVPACK_PORTABLE int pixels() const { return n * h * w; }

  CONVPACK_PORTABLE int offset(Pixel pixel) const {
    return pixel.n * stride_n + pixel.h * stride_h + pixel.w * stride_w;
  }

  CONVPACK_PORTABLE bool contains(int row, int column) const {
    return in_range(row, h) && in_range(column, w);
  }

  template <class T>
  CONVPACK_PORTABLE T* at(Pixel pixel, int channel) const {
    return static_cast<T*>(data) + (offset(pixel) + channel * stride_c);
  }

  // Whether each pixel's channels can be moved in aligned runs of `bytes`.
  bool has_runs_of(int bytes, DataType type) const {
    const int width = bytes / size_of(type);
    return stride_c == 1 && (c | stride_n | stride_h | stride_w) % width == 0 &&
           is_aligned(data, bytes);
  }
};

// Turns a position in the list of all pixels into a Pixel.
struct PixelIndexer {
  PixelIndexer() = default;
  PixelIndexer(int height, int width) : rows(height), columns(width) {}

  CONVPACK_PORTABLE Pixel operator()(int index) const {
    const auto [row, w] = columns.divide(index);
    const auto [n, h] = rows.divide(row);
    return {n, h, w};
  }

  Divisor rows, columns;
};

// Adjacent channels that move in one instruction.
template <class T, int Width>
struct alignas(sizeof(T) * Width < kVectorBytes ? sizeof(T) * Width : kVectorBytes) Run {
  T element[Width];

#ifdef __CUDA_ARCH__
  // Without the detour through integers, nvcc moves 16-bit elements one by one.
  static constexpr int kBytes = sizeof(T) * Width;
  using Bits = std::conditional_t<
      kBytes == 16, uint4,
      std::conditional_t<kBytes == 8, uint2,
                         std::conditional_t<kBytes == 4, uint32_t,
                                            std::conditional_t<kBytes == 2, uint16_t, Run>>>>;
#else
  using Bits = Run;
#endif

  static CONVPACK_PORTABLE Run load(const T* source) { return load_or_zero(source, true); }

  static CONVPACK_PORTABLE Run load_or_zero(const T* source, bool valid) {
    Run run;
    *reinterpret_cast<Bits*>(&run) = valid ? *reinterpret_cast<const Bits*>(source) : Bits{};
    return run;
  }

  static CONVPACK_PORTABLE Run filled(T value) {
    Run run;
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) run.element[i] = value;
    return run;
  }

  CONVPACK_PORTABLE void store(T* target) const {
    *reinterpret_cast<Bits*>(target) = *reinterpret_cast<const Bits*>(this);
  }

  // To global memory. In C++, nvcc would move the address and the rounding behind a branch.
  CONVPACK_PORTABLE void store_if(bool exists, T* target) const {
#ifdef __CUDA_ARCH__
    if constexpr (kBytes == 4) {
      asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b32 [%0], %1;}" ::"l"(target),
                   "r"(*reinterpret_cast<const Bits*>(this)), "r"(int{exists}));
      return;
    } else if constexpr (kBytes == 2) {
      asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1;}" ::"l"(target),
                   "h"(*reinterpret_cast<const Bits*>(this)), "r"(int{exists}));
      return;
    }
#endif
    if (exists) store(target);
  }

  static CONVPACK_PORTABLE Run rounded(const float* values) {
    Run run;
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) run.element[i] = static_cast<T>(values[i]);
    return run;
  }

  CONVPACK_PORTABLE float operator[](int i) const { return static_cast<float>(element[i]); }
};

}  // namespace convpack
