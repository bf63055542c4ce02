// A 3x3 depthwise layer on integers. A thread takes a word of channels of a small tile, and
// regroups its input so that a word holds adjacent pixels of one channel. One dp4a then does a row
// of a window of bytes. One of shorts takes two dp2a for the weights' low bytes, and two for the
// high.
#include "kernels/families/int8/depthwise.h"

#include "kernels/families/support/integers.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/ptx.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kSize = 3;

struct StripArguments {
  Convolution conv;
  PixelIndexer tile_indexer;
  Divisor words;
  Sweep sweep;
  int items;
};

template <class T>
__device__ __forceinline__ int dot(uint32_t pixels, uint32_t weights, int sum) {
  if constexpr (std::is_signed_v<T>) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pixels), "r"(weights));
  } else {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pixels), "r"(weights));
  }
  return sum;
}

// From four words of a pixel each, to four of a channel each.
__device__ __forceinline__ void transpose(uint32_t (&channels)[4], const uint32_t* pixels) {
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const int pair = c < 2 ? 0x5140 : 0x7362;
    channels[c] = __byte_perm(__byte_perm(pixels[0], pixels[1], pair),
                              __byte_perm(pixels[2], pixels[3], pair), c % 2 ? 0x7632 : 0x5410);
  }
}

// A thread's tile.
template <class T, int Stride, int Rows>
struct Strip {
  static constexpr int kChannels = 4 / sizeof(T), kWidth = byte_strip_width(Stride);
  static constexpr int kInputRows = (Rows - 1) * Stride + kSize,
                       kInputColumns = (kWidth - 1) * Stride + kSize;

  __device__ explicit Strip(const StripArguments& a) : conv(a.conv), words(a.words.value()) {
    const int item = a.sweep(blockIdx.x) * kByteStripThreads + threadIdx.x;
    const auto [tile, own] = a.words.divide(item);
    const Pixel index = a.tile_indexer(tile);
    exists = item < a.items, word = own, corner = {index.n, index.h * Rows, index.w * kWidth};
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      const int filters = conv.epilogue.y.c;
      prefetch_range_to_l2(conv.weights, kSize * kSize * 4 * words / kVectorBytes * kVectorBytes);
      prefetch_range_to_l2(conv.epilogue.table, 2 * filters * sizeof(float));
      prefetch_range_to_l2(conv.epilogue.bytes.bias, filters * sizeof(SumOf<T>));
    }
  }

  __device__ uint32_t weights(int row, int column) const {
    return static_cast<const uint32_t*>(conv.weights)[(row * kSize + column) * words + word];
  }

  template <class Value>
  __device__ Run<Value, kChannels> of_channels(const Value* row) const {
    return Run<Value, kChannels>::load(row + word * kChannels);
  }

  __device__ void load(uint32_t (&inputs)[kInputRows][6]) const {
    const Image& x = conv.x;
    const Pixel origin = conv.window.origin(corner);
    const auto padding = Run<T, kChannels>::filled(conv.padding<T>());
    const T* source = x.at<const T>(origin, word * kChannels);
#pragma unroll
    for (int row = 0; row < kInputRows; ++row, source += x.stride_h) {
#pragma unroll
      for (int column = 0; column < kInputColumns; ++column) {
        inputs[row][column] =
            x.contains(origin.h + row, origin.w + column)
                ? load_once(reinterpret_cast<const uint32_t*>(source + column * x.stride_w))
                : reinterpret_cast<const uint32_t&>(padding);
      }
    }
  }

  __device__ void store(int row, const uint32_t (&results)[kWidth]) const {
    const Image& y = conv.epilogue.y;
    T* target = y.at<T>(corner, word * kChannels) + row * y.stride_h;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (corner.h + row < y.h && corner.w + i < y.w)
        *reinterpret_cast<uint32_t*>(target + i * y.stride_w) = results[i];
    }
  }

  const Convolution& conv;
  int words, word;
  Pixel corner;
  bool exists;
};

template <class T, int Stride, int Rows>
__global__ void __launch_bounds__(kByteStripThreads, 4)
    depthwise_bytes_kernel(const __grid_constant__ StripArguments a) {
  using S = Strip<T, Stride, Rows>;
  constexpr int kWidth = S::kWidth, kChannels = S::kChannels;
  const Epilogue& epilogue = a.conv.epilogue;
  const S strip(a);
  wait_for_previous_kernel();
  if (!strip.exists) return;

  uint32_t weights[kSize][kChannels];
#pragma unroll
  for (int r = 0; r < kSize; ++r) {
    const uint32_t taps[] = {strip.weights(r, 0), strip.weights(r, 1), strip.weights(r, 2), 0};
    transpose(weights[r], taps);
  }
  const auto integer_bias = strip.of_channels(epilogue.bytes.bias);
  const auto scale = strip.of_channels(epilogue.table);
  const auto bias = strip.of_channels(epilogue.table + epilogue.y.c);
  uint32_t inputs[S::kInputRows][6] = {};
  strip.load(inputs);

#pragma unroll
  for (int row = 0; row < Rows; ++row) {
    float values[kWidth * kChannels];
#pragma unroll
    for (int i = 0; i < kWidth * kChannels; ++i) {
      const int column = i / kChannels * Stride, c = i % kChannels;
      int sum = integer_bias.element[c];
#pragma unroll
      for (int r = 0; r < kSize; ++r) {
        uint32_t pixels[kChannels];  // The compiler shares these among the outputs.
        transpose(pixels, inputs[row * Stride + r] + column / 2 * 2);
        sum = dot<T>(pixels[c], weights[r][c] << column % 2 * 8, sum);
      }
      values[i] = sum * scale[c] + bias[c];
    }
    epilogue.activation.apply_lean(values);
    uint32_t words[kWidth];
    epilogue.bytes.pack(words, values);
    strip.store(row, words);
  }
}

// Two pixels by two weights, whose word has their low bytes and then their high bytes.
template <class T>
__device__ __forceinline__ void dot_shorts(uint32_t pixels, uint32_t weights, int& low, int& high) {
  if constexpr (std::is_signed_v<T>) {
    asm("dp2a.lo.s32.u32 %0, %2, %3, %0; dp2a.hi.s32.s32 %1, %2, %3, %1;"
        : "+&r"(low), "+r"(high)
        : "r"(pixels), "r"(weights));
  } else {
    asm("dp2a.lo.u32.u32 %0, %2, %3, %0; dp2a.hi.u32.s32 %1, %2, %3, %1;"
        : "+&r"(low), "+r"(high)
        : "r"(pixels), "r"(weights));
  }
}

template <class T, int Stride, int Rows>
__global__ void __launch_bounds__(kByteStripThreads, 4)
    depthwise_shorts_kernel(const __grid_constant__ StripArguments a) {
  using S = Strip<T, Stride, Rows>;
  constexpr int kWidth = S::kWidth;
  const Epilogue& epilogue = a.conv.epilogue;
  const S strip(a);
  wait_for_previous_kernel();
  if (!strip.exists) return;

  uint32_t taps[kSize][kSize + 2] = {};  // Between zeros.
#pragma unroll
  for (int i = 0; i < kSize * kSize; ++i)
    taps[i / kSize][1 + i % kSize] = strip.weights(i / kSize, i % kSize);
  const auto integer_bias =
      strip.of_channels(reinterpret_cast<const int64_t*>(epilogue.bytes.bias));
  const auto scale = strip.of_channels(epilogue.table);
  const auto bias = strip.of_channels(epilogue.table + epilogue.y.c);
  uint32_t inputs[S::kInputRows][6] = {};
  strip.load(inputs);

  float values[Rows * kWidth * 2];
#pragma unroll
  for (int i = 0; i < Rows * kWidth * 2; ++i) {
    const int row = i / 2 / kWidth * Stride, column = i / 2 % kWidth * Stride, c = i % 2;
    int low = 0, high = 0;
#pragma unroll
    for (int j = 0; j < 2 * kSize; ++j) {
      // The compiler shares both words among the outputs.
      const uint32_t* pixels = inputs[row + j / 2] + column / 2 * 2 + j % 2 * 2;
      const uint32_t* weights = taps[j / 2] + 1 - column % 2 + j % 2 * 2;
      dot_shorts<T>(__byte_perm(pixels[0], pixels[1], c ? 0x7632 : 0x5410),
                    __byte_perm(weights[0], weights[1], c ? 0x7362 : 0x5140), low, high);
    }
    values[i] = float(int64_t{high} * 256 + low + integer_bias.element[c]) * scale[c] + bias[c];
  }
  epilogue.bytes.round_inner(values);
  epilogue.activate_with_rounded_gate(values);
#pragma unroll
  for (int row = 0; row < Rows; ++row) {
    uint32_t words[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      words[i] = packed_shorts<T>(epilogue.bytes, values + 2 * (row * kWidth + i));
    strip.store(row, words);
  }
}

template <class T, int Stride, int Rows>
void launch_instance(const Convolution& conv, const Queue& queue) {
  const Image& y = conv.epilogue.y;
  const int down = ceil_div(y.h, Rows), across = ceil_div(y.w, byte_strip_width(Stride));
  const int words = y.c * sizeof(T) / 4, items = y.n * down * across * words;
  const LaunchShape shape{dim3(ceil_div(items, kByteStripThreads)), dim3(kByteStripThreads)};
  const StripArguments a{conv, PixelIndexer(down, across), Divisor(words),
                         Sweep::next(shape.blocks.x), items};
  if constexpr (kIsByte<T>) {
    launch<depthwise_bytes_kernel<T, Stride, Rows>>(shape, queue, a);
  } else {
    launch<depthwise_shorts_kernel<T, Stride, Rows>>(shape, queue, a);
  }
}

template <class T, int Stride>
void launch_stride(int tile, const Convolution& conv, const Queue& queue) {
  tile == 0 ? launch_instance<T, Stride, kByteStripRows[0]>(conv, queue)
            : launch_instance<T, Stride, kByteStripRows[1]>(conv, queue);
}

}  // namespace

void launch_depthwise_bytes(const ConvPlan& plan, const Convolution& conv, const Queue& queue) {
  const auto launch_in = [&](auto element) {
    using T = decltype(element);
    conv.window.w.stride == 1 ? launch_stride<T, 1>(plan.tile, conv, queue)
                              : launch_stride<T, 2>(plan.tile, conv, queue);
  };
  conv.is_wide() ? with_short_type(conv.type, launch_in) : with_byte_type(conv.type, launch_in);
}

}  // namespace convpack::cuda
