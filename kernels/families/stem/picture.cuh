// How the stems read a picture of any layout and type, as pixels of four channels.
#pragma once

#include "kernels/families/stem/stem.h"
#include "kernels/families/support/ptx.cuh"

namespace convpack::cuda {

struct Picture {
  static constexpr int kChannels = StemLayout::kChannels;

  explicit Picture(const Convolution& conv)
      : x(conv.x),
        conversion(conv.conversion() ? *conv.conversion() : Conversion{conv.type}),
        converts_floats(conv.conversion() && conversion.type == DataType::kFloat32),
        converts_bytes(conv.conversion() && conversion.type == DataType::kUInt8),
        element_bytes(size_of(conversion.type)),
        padding(conv.epilogue.bytes.x_zero_point) {
    for (int c = 0; c < kChannels; ++c) {
      channels[c] = static_cast<const char*>(x.data) +
                    int64_t{std::min(c, x.c - 1)} * x.stride_c * element_bytes;
    }
  }

  __device__ void prefetch(Pixel pixel) const {
    if (!x.contains(pixel.h, pixel.w)) return;
    for (const char* channel : channels)
      prefetch_to_l2(channel + int64_t{x.offset(pixel)} * element_bytes);
  }

  Image x;
  Conversion conversion;
  int converts_floats, converts_bytes, element_bytes, padding;
  const char* channels[kChannels];
};

// Pixels of one column, whose loads are in flight together. `T` is the type of the layer.
template <class T, int Count>
class PictureColumn {
  static constexpr int kChannels = Picture::kChannels;
  using OwnBits =
      std::conditional_t<kIsByte<T>, T, std::conditional_t<kIsHalf<T>, uint16_t, uint32_t>>;

 public:
  // They lie `step` rows apart. Those from the row `end` on are padding.
  __device__ void fetch(const Picture& picture, Pixel first, int step, int end) {
    top_ = first.h, step_ = step;
    end_ = in_range(first.w, picture.x.w) ? max(min(end, picture.x.h), 0) : 0;
    if (picture.converts_floats) return fetch_as<uint32_t>(picture, first);
    if (!kIsByte<T> && picture.converts_bytes) return fetch_as<uint8_t>(picture, first);
    fetch_as<OwnBits>(picture, first);
  }

  // Calls `take(index, pixel)`. An `Operand` is a T, or holds the value of a byte.
  template <class Operand, class Take>
  __device__ void hand_over(const Picture& picture, const Take& take) const {
    const Conversion& conversion = picture.conversion;
    const auto each = [&](const auto& convert) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        Run<Operand, kChannels> pixel;
#pragma unroll
        for (int c = 0; c < kChannels; ++c) pixel.element[c] = convert(bits_[i][c], i, c);
        take(i, pixel);
      }
    };
    if constexpr (kIsByte<T>) {
      if (!picture.converts_floats)
        return each(
            [&](int byte, int i, int) { return Operand(is_inside(i) ? byte : picture.padding); });
      // The padding's zero is the zero point.
      const auto quantized = [&](uint32_t bits, int, int) {
        const float value = conversion.quantizer(__uint_as_float(bits));
        if constexpr (kIsByte<Operand>) {
          return Operand(__float_as_uint(value + kRounder));
        } else {
          return Operand(value);
        }
      };
      if (picture.x.c == kChannels) return each(quantized);
      each([&](uint32_t bits, int i, int c) {
        return c + 1 < kChannels ? quantized(bits, i, c) : Operand{};
      });
    } else {
      const auto scaled = [&](float value, int i, int c) {
        return T(is_inside(i) ? value * conversion.scale[c] + conversion.bias[c] : 0.f);
      };
      if (picture.converts_floats)
        return each(
            [&](uint32_t bits, int i, int c) { return scaled(__uint_as_float(bits), i, c); });
      if (picture.converts_bytes)
        return each([&](uint32_t byte, int i, int c) { return scaled(byte, i, c); });
      each([](OwnBits bits, int, int) { return reinterpret_cast<const T&>(bits); });
    }
  }

 private:
  __device__ bool is_inside(int i) const { return in_range(top_ + i * step_, end_); }

  template <class Bits>
  __device__ void fetch_as(const Picture& picture, Pixel first) {
    const int start = picture.x.offset(first), next = step_ * picture.x.stride_h;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (int i = 0; i < Count; ++i) bits_[i][c] = 0;
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (c > 0 && c == picture.x.c) break;
#pragma unroll
      for (int i = 0; i < Count; ++i)
        load_if<Bits>(is_inside(i), bits_[i][c], picture.channels[c], start + i * next);
    }
  }

  // From C++, the compiler makes three times as many instructions.
  template <class Bits>
  static __device__ void load_if(bool exists, uint32_t& bits, const char* start, int index) {
#define CONVPACK_LOAD_IF(type)                                                           \
  asm volatile(                                                                          \
      "{ .reg .pred p; .reg .b64 at; setp.ne.b32 p, %1, 0; mad.wide.s32 at, %3, %4, %2;" \
      "@p ld.global." type " %0, [at]; }"                                                \
      : "+r"(bits)                                                                       \
      : "r"(int{exists}), "l"(start), "r"(index), "n"(sizeof(Bits))                      \
      : "memory")
    if constexpr (sizeof(Bits) == 4) CONVPACK_LOAD_IF("u32");
    if constexpr (sizeof(Bits) == 2) CONVPACK_LOAD_IF("u16");
    if constexpr (std::is_same_v<Bits, uint8_t>) CONVPACK_LOAD_IF("u8");
    if constexpr (std::is_same_v<Bits, int8_t>) CONVPACK_LOAD_IF("s8");
#undef CONVPACK_LOAD_IF
  }

  uint32_t bits_[Count][kChannels];
  int top_, step_, end_;
};

}  // namespace convpack::cuda
