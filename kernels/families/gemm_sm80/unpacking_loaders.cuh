// Hopper's tensor cores have no 4-bit product. So such operands become bytes in registers, on their
// way to a stage. Either operand may be bytes already.
#pragma once

#include "kernels/families/gemm_sm80/loaders.cuh"
#include "kernels/problem/any_type.h"

namespace convpack::cuda {

// Sixteen unsigned nibbles as bytes, each less `zero`.
__device__ __forceinline__ uint4 unpacked(uint2 nibbles, int zero) {
  const auto bytes = [&](uint32_t word, int selector) {
    return __vsub4(__byte_perm(word, word >> 4, selector) & 0x0f0f0f0f, 0x01010101u * zero);
  };
  return {bytes(nibbles.x, 0x5140), bytes(nibbles.x, 0x7362), bytes(nibbles.y, 0x5140),
          bytes(nibbles.y, 0x7362)};
}

template <int Rows, int Threads>
class UnpackingFilterLoader {
  using Share = CopyShare<int8_t, Rows, Threads, kVectorBytes>;

 public:
  __device__ UnpackingFilterLoader(const GemmArguments& a, const BlockPlace& place)
      : a_(a), place_(place) {}

  // Depth beyond the filters must read as zeros, since the pixels there read as padding.
  __device__ void load(char* stage, int slice) const {
    const auto* weights = static_cast<const int8_t*>(a_.conv.weights);
    const int depth = Share::depth(slice);
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) {
      const int filter = place_.first_filter + Share::row(i),
                offset = filter * a_.conv.filter_stride + depth;
      const bool exists = depth < a_.padded_depth && Share::row(i) < place_.filters;
      if (a_.conv.epilogue.bytes.weight_zeros == nullptr || !exists) {
        Share::copy(stage, i, weights + offset, exists);
      } else {
        *reinterpret_cast<uint4*>(Share::place(stage, i)) =
            unpacked(*reinterpret_cast<const uint2*>(weights + offset / 2),
                     a_.conv.epilogue.bytes.weight_zeros[filter]);
      }
    }
  }

 private:
  const GemmArguments& a_;
  BlockPlace place_;
};

// For any window and layout.
template <class T, int Rows, int Threads>
class UnpackingPixelLoader {
  using Share = CopyShare<T, Rows, Threads, kVectorBytes>;

 public:
  struct Arguments : GemmArguments {
    explicit Arguments(const GemmArguments& common)
        : GemmArguments(common),
          vector_input(conv.x.has_runs_of(kVectorBytes, conv.type) &&
                       conv.group_channels() % kVectorBytes == 0) {}

    bool vector_input;
  };

  __device__ UnpackingPixelLoader(const Arguments& a, const BlockPlace& place)
      : a_(a), first_offset_(place.first_channel * a.conv.x.stride_c) {
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) origins_[i] = window_origin(a, place, Share::row(i));
  }

  __device__ void load(char* stage, int slice) const {
    if (!a_.vector_input) return gather(stage, slice);
    const Image& x = a_.conv.x;
    const DepthPosition position(a_, Share::depth(slice));
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) {
      const bool inside = position.inside(x, origins_[i].h, origins_[i].w);
      const int offset = first_offset_ + x.offset(origins_[i]) + position.offset;
      if (bits_of(a_.conv.type) == 8 || !inside) {
        Share::copy_or_pad(stage, i, static_cast<const T*>(x.data) + offset, inside, a_.conv);
      } else {
        constexpr uint32_t kSigns = std::is_signed_v<T> ? 0x88888888 : 0;
        const uint2 nibbles = static_cast<const uint2*>(x.data)[offset / kVectorBytes];
        *reinterpret_cast<uint4*>(Share::place(stage, i)) =
            unpacked({nibbles.x ^ kSigns, nibbles.y ^ kSigns}, kSigns & 8);
      }
    }
  }

 private:
  __device__ void gather(char* stage, int slice) const {
    const Image& x = a_.conv.x;
#pragma unroll 1
    for (int j = 0; j < kVectorBytes; ++j) {
      const DepthPosition position(a_, Share::depth(slice) + j);
#pragma unroll
      for (int i = 0; i < Share::kCopies; ++i) {
        const int offset = first_offset_ + x.offset(origins_[i]) + position.offset;
        const DataType type = bits_of(a_.conv.type) == 8 ? DataType::kUInt8
                              : std::is_signed_v<T>      ? DataType::kInt4
                                                         : DataType::kUInt4;
        Share::place(stage, i)[j] = position.inside(x, origins_[i].h, origins_[i].w)
                                        ? T(load_any<int>(type, x.data, offset))
                                        : a_.conv.template padding<T>();
      }
    }
  }

  const Arguments& a_;
  int first_offset_;
  Pixel origins_[Share::kCopies];
};

}  // namespace convpack::cuda
