// Depthwise convolution straight from global memory. A thread takes 16 bytes of channels of a strip
// of pixels along a row, whose windows share their loads.
#include "kernels/families/depthwise/direct.h"

#include "kernels/families/support/for_each_output.cuh"

namespace convpack::cuda {
namespace {

constexpr int kThreads = 128;

struct DepthwiseArguments {
  Convolution conv;
  PixelIndexer strip_indexer;
  Divisor runs;
  int items;
};

// With a strip of one pixel, the window's stride and dilation are free, and `Stride` is unused.
template <class T, int Size, int Strip, int Stride>
__global__ void __launch_bounds__(kThreads, 4)
    depthwise_kernel(const __grid_constant__ DepthwiseArguments a) {
  constexpr int kWidth = kVectorWidth<T>, kColumns = (Strip - 1) * Stride + Size;
  // Unrolling hides latency, but beyond these sizes it runs out of registers.
  constexpr int kUnrolledRows = Size == 3 || (Size == 5 && Strip == 1) ? Size : 1;
  using Vector = Run<T, kWidth>;
  const Image &x = a.conv.x, &y = a.conv.epilogue.y;

  const int item = blockIdx.x * kThreads + threadIdx.x;
  const auto [strip, run] = a.runs.divide(item);
  const int channel = run * kWidth;
  Pixel first = a.strip_indexer(strip);
  first.w *= Strip;
  const Pixel origin = a.conv.window.origin(first);
  const T* weights = static_cast<const T*>(a.conv.weights) + channel;
  wait_for_previous_kernel();
  if (item >= a.items) return;

  float sums[Strip * kWidth] = {};
#pragma unroll kUnrolledRows
  for (int r = 0; r < Size; ++r) {
    Vector inputs[kColumns];
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const Pixel source = a.conv.window.tap(origin, r, column);
      inputs[column] =
          Vector::load_or_zero(x.at<const T>(source, channel), x.contains(source.h, source.w));
    }
#pragma unroll
    for (int s = 0; s < Size; ++s) {
      const Vector weight = Vector::load(weights + (r * Size + s) * y.c);
#pragma unroll
      for (int i = 0; i < Strip * kWidth; ++i) {
        sums[i] += inputs[i / kWidth * Stride + s][i % kWidth] * weight[i % kWidth];
      }
    }
  }

  Pixel pixels[Strip];
  bool exists[Strip];
#pragma unroll
  for (int i = 0; i < Strip; ++i) {
    pixels[i] = {first.n, first.h, first.w + i};
    exists[i] = pixels[i].w < y.w;
  }
  a.conv.epilogue.finish<T>(sums, pixels, exists, channel, VectorAccess<kWidth>{});
}

template <class T, int Size, int Strip, int Stride>
void launch_instance(const Convolution& conv, const Queue& queue) {
  const Image& y = conv.epilogue.y;
  const int strips = ceil_div(y.w, Strip), runs = y.c / kVectorWidth<T>;
  const int items = y.n * y.h * strips * runs;
  launch<depthwise_kernel<T, Size, Strip, Stride>>(
      {dim3(ceil_div(items, kThreads)), dim3(kThreads)}, queue,
      DepthwiseArguments{conv, PixelIndexer(y.h, strips), Divisor(runs), items});
}

template <class T, int Size>
void launch_unrolled(ConvPath path, const Convolution& conv, const Queue& queue) {
  if (path == ConvPath::kDepthwisePixel) return launch_instance<T, Size, 1, 1>(conv, queue);
  conv.window.w.stride == 1 ? launch_instance<T, Size, kDepthwiseStrip, 1>(conv, queue)
                            : launch_instance<T, Size, kDepthwiseStrip, 2>(conv, queue);
}

template <class T>
void launch_any_window(const Convolution& conv, const Queue& queue) {
  constexpr int kWidth = kRunWidth<T>;
  if (has_depthwise_vectors(conv, 2))
    return for_each_output(conv.epilogue.y, kWidth, DepthwiseOutput<T, kWidth, 2>{conv}, queue);
  has_depthwise_vectors(conv)
      ? for_each_output(conv.epilogue.y, kWidth, DepthwiseOutput<T, kWidth>{conv}, queue)
      : for_each_output(conv.epilogue.y, 1, DepthwiseOutput<T, 1>{conv}, queue);
}

}  // namespace

void launch_direct_depthwise(const ConvPlan& plan, const Convolution& conv, const Queue& queue) {
  if (plan.path == ConvPath::kDepthwiseAny) {
    return with_element_type(
        conv.type, [&](auto element) { launch_any_window<decltype(element)>(conv, queue); });
  }
  with_float_type(conv.type, [&](auto element) {
    using T = decltype(element);
    if (conv.window.w.size == 3) return launch_unrolled<T, 3>(plan.path, conv, queue);
    if (conv.window.w.size == 5) return launch_unrolled<T, 5>(plan.path, conv, queue);
    launch_unrolled<T, 7>(plan.path, conv, queue);
  });
}

}  // namespace convpack::cuda
