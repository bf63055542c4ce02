// How the stems read a picture of any layout and type, as pixels of four channels.
#pragma once

#include "kernels/families/stem/stem.h"
#include "kernels/families/support/ptx.cuh"

namespace convpack::cuda {

struct Picture {
  static constexpr int kChannels = StemLayout::kChannels;

  template <class T>
  using OwnBits =
      std::conditional_t<kIsByte<T>, T, std::conditional_t<kIsHalf<T>, uint16_t, uint32_t>>;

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

  // Calls `use` with a value of the type to load. `T` is the type of the layer.
  template <class T, class Use>
  __device__ void with_loaded_type(const Use& use) const {
    if (converts_floats) return use(uint32_t{});
    if (!kIsByte<T> && converts_bytes) return use(uint8_t{});
    use(OwnBits<T>{});
  }

  // Calls `use` with a function of (bits, is_inside, channel), which gives a T. The bits of what is
  // not inside must be zeros.
  template <class T, class Use>
  __device__ void with_converter(const Use& use) const {
    if constexpr (kIsByte<T>) {
      if (!converts_floats)
        return use([&](int byte, bool is_inside, int) { return T(is_inside ? byte : padding); });
      // The padding's zero is the zero point.
      use([&](uint32_t bits, bool, int) {
        return T(__float_as_uint(conversion.quantizer.beside_rounder(__uint_as_float(bits))));
      });
    } else {
      const auto scaled = [&](float value, bool is_inside, int c) {
        return T(is_inside ? value * conversion.scale[c] + conversion.bias[c] : 0.f);
      };
      if (converts_floats)
        return use([&](uint32_t bits, bool is_inside, int c) {
          return scaled(__uint_as_float(bits), is_inside, c);
        });
      if (converts_bytes) return use(scaled);
      use([](OwnBits<T> bits, bool, int) { return reinterpret_cast<const T&>(bits); });
    }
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

 public:
  // They lie `step` rows apart. Those from the row `end` on are padding.
  __device__ void fetch(const Picture& picture, Pixel first, int step, int end) {
    top_ = first.h, step_ = step;
    end_ = in_range(first.w, picture.x.w) ? max(min(end, picture.x.h), 0) : 0;
    picture.with_loaded_type<T>([&](auto bits) { fetch_as<decltype(bits)>(picture, first); });
  }

  // Calls `take(index, pixel)`.
  template <class Take>
  __device__ void hand_over(const Picture& picture, const Take& take) const {
    picture.with_converter<T>([&](const auto& convert) {
      const auto each = [&](int channels) {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          Run<T, kChannels> pixel;
#pragma unroll
          for (int c = 0; c < kChannels; ++c)
            pixel.element[c] = c < channels ? convert(bits_[i][c], is_inside(i), c) : T{};
          take(i, pixel);
        }
      };
      // Rounding is dear enough to spare.
      kIsByte<T>&& picture.x.c < kChannels ? each(kChannels - 1) : each(kChannels);
    });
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

  uint32_t bits_[Count][kChannels];
  int top_, step_, end_;
};

}  // namespace convpack::cuda
