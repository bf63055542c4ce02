// An 8-bit 3x3 depthwise layer. A thread takes four channels of a small tile, and regroups its
// input so that a word holds adjacent pixels of one channel. One dp4a then does a row of a window.
#include "kernels/families/int8/depthwise.h"

#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/ptx.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kChannels = 4, kSize = 3;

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
__device__ __forceinline__ void transpose(uint32_t (&channels)[kChannels], const uint32_t* pixels) {
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    const int pair = c < 2 ? 0x5140 : 0x7362;
    channels[c] = __byte_perm(__byte_perm(pixels[0], pixels[1], pair),
                              __byte_perm(pixels[2], pixels[3], pair), c % 2 ? 0x7632 : 0x5410);
  }
}

template <class T, int Stride, int Rows>
__global__ void __launch_bounds__(kByteStripThreads, 4)
    depthwise_bytes_kernel(const __grid_constant__ StripArguments a) {
  constexpr int kWidth = 4 / Stride;
  constexpr int kInputRows = (Rows - 1) * Stride + kSize,
                kInputColumns = (kWidth - 1) * Stride + kSize;
  const Epilogue& epilogue = a.conv.epilogue;
  const Image &x = a.conv.x, &y = epilogue.y;
  const int item = a.sweep(blockIdx.x) * kByteStripThreads + threadIdx.x;
  const auto [tile, word] = a.words.divide(item);
  const int channel = word * kChannels;
  const Pixel index = a.tile_indexer(tile), corner{index.n, index.h * Rows, index.w * kWidth};
  const Pixel origin = a.conv.window.origin(corner);
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    prefetch_range_to_l2(a.conv.weights, kSize * kSize * y.c / kVectorBytes * kVectorBytes);
    prefetch_range_to_l2(epilogue.table, 2 * y.c * sizeof(float));
    prefetch_range_to_l2(epilogue.bytes.bias, y.c * sizeof(int));
  }
  wait_for_previous_kernel();
  if (item >= a.items) return;

  uint32_t weights[kSize][kChannels];
#pragma unroll
  for (int r = 0; r < kSize; ++r) {
    const auto* row =
        static_cast<const uint32_t*>(a.conv.weights) + r * kSize * a.words.value() + word;
    const uint32_t taps[] = {row[0], row[a.words.value()], row[2 * a.words.value()], 0};
    transpose(weights[r], taps);
  }
  const auto integer_bias = Run<int, kChannels>::load(epilogue.bytes.bias + channel);
  const auto scale = Run<float, kChannels>::load(epilogue.table + channel);
  const auto bias = Run<float, kChannels>::load(epilogue.table + y.c + channel);

  const uint32_t padding = 0x01010101u * uint8_t(epilogue.bytes.x_zero_point);
  const char* source = x.at<const char>(origin, channel);
  uint32_t inputs[kInputRows][6] = {};
#pragma unroll
  for (int row = 0; row < kInputRows; ++row, source += x.stride_h) {
#pragma unroll
    for (int column = 0; column < kInputColumns; ++column) {
      inputs[row][column] =
          x.contains(origin.h + row, origin.w + column)
              ? load_once(reinterpret_cast<const uint32_t*>(source + column * x.stride_w))
              : padding;
    }
  }

  char* target = y.at<char>(corner, channel);
#pragma unroll
  for (int row = 0; row < Rows; ++row, target += y.stride_h) {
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
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (corner.h + row < y.h && corner.w + i < y.w)
        *reinterpret_cast<uint32_t*>(target + i * y.stride_w) = words[i];
    }
  }
}

template <class T, int Stride, int Rows>
void launch_instance(const Convolution& conv, const Queue& queue) {
  const Image& y = conv.epilogue.y;
  const int down = ceil_div(y.h, Rows), across = ceil_div(y.w, byte_strip_width(Stride));
  const int items = y.n * down * across * (y.c / kChannels),
            blocks = ceil_div(items, kByteStripThreads);
  launch<depthwise_bytes_kernel<T, Stride, Rows>>(
      {dim3(blocks), dim3(kByteStripThreads)}, queue,
      StripArguments{conv, PixelIndexer(down, across), Divisor(y.c / kChannels),
                     Sweep::next(blocks), items});
}

template <class T, int Stride>
void launch_stride(int tile, const Convolution& conv, const Queue& queue) {
  tile == 0 ? launch_instance<T, Stride, kByteStripRows[0]>(conv, queue)
            : launch_instance<T, Stride, kByteStripRows[1]>(conv, queue);
}

}  // namespace

void launch_depthwise_bytes(const ConvPlan& plan, const Convolution& conv, const Queue& queue) {
  with_byte_type(conv.type, [&](auto element) {
    using T = decltype(element);
    conv.window.w.stride == 1 ? launch_stride<T, 1>(plan.tile, conv, queue)
                              : launch_stride<T, 2>(plan.tile, conv, queue);
  });
}

}  // namespace convpack::cuda
