// Outputs of the convolutions that DenseOutput and DepthwiseOutput do not cover, one by one. The
// GPU takes its depthwise layers of these kinds here too.
#pragma once

#include "kernels/problem/convolution.h"
#include "kernels/problem/plain_epilogue.h"

namespace convpack {

// Where the weights of a convolution lie.
struct FilterIndexer {
  explicit FilterIndexer(const Convolution& conv)
      : filters(conv.group_filters()),
        channels(conv.group_channels()),
        filter_stride(conv.depthwise() ? 1 : conv.filter_stride),
        tap_stride(conv.depthwise() ? conv.epilogue.y.c : channels) {}

  CONVPACK_PORTABLE int first_channel(int filter) const {
    return filters.divide(filter).quotient * channels;
  }
  CONVPACK_PORTABLE int offset(int filter, int tap) const {
    return filter * filter_stride + tap * tap_stride;
  }

  Divisor filters;
  int channels, filter_stride, tap_stride;
};

// In three dimensions, in a float type. More than one channel needs a depthwise layer with vectors.
template <class T, int Width>
struct VolumeOutput {
  Convolution conv;
  Planes planes = conv.planes_or_one();
  FilterIndexer filters{conv};

  CONVPACK_PORTABLE void operator()(Pixel pixel, int filter) const {
    const T* x = conv.x.at<const T>({}, filters.first_channel(filter));
    float sums[Width] = {};
    planes.for_each_tap(conv.x, conv.window, pixel, [&](int tap, Planes::Source source) {
      const T* weights = static_cast<const T*>(conv.weights) + filters.offset(filter, tap);
      for (int c = 0; source.exists && c < (Width > 1 ? 1 : filters.channels); ++c) {
        const auto input = Run<T, Width>::load(x + source.offset + c * conv.x.stride_c);
        const auto weight = Run<T, Width>::load(weights + c);
        CONVPACK_UNROLL
        for (int i = 0; i < Width; ++i) sums[i] += input[i] * weight[i];
      }
    });
    conv.epilogue.finish<T>(sums, pixel, filter);
  }
};

// Two filters of a wide or mixed convolution, whose weights are of type `Weight` unless packed.
template <class Sum, class Weight>
struct PlainOutput {
  Convolution conv;
  Planes planes = conv.planes_or_one();
  FilterIndexer filters{conv};

  CONVPACK_PORTABLE void operator()(Pixel pixel, int filter) const {
    using Factor = std::conditional_t<std::is_integral_v<Sum>, int, Sum>;
    const Image& x = conv.x;
    const int count = filter + 1 < conv.epilogue.y.c ? 2 : 1;
    const int first_channels[] = {filters.first_channel(filter), filters.first_channel(filter + 1)};
    Sum sums[2] = {};
    planes.for_each_tap(x, conv.window, pixel, [&](int tap, Planes::Source source) {
      for (int c = 0; c < filters.channels; ++c) {
        Factor inputs[2];
        inputs[0] = inputs[1] = conv.epilogue.bytes.x_zero_point;
        if (source.exists) {
          load_any(inputs, conv.type, x.data, source.offset + (first_channels[0] + c) * x.stride_c,
                   (first_channels[1] - first_channels[0]) * x.stride_c, count);
        }
        CONVPACK_UNROLL
        for (int i = 0; i < 2; ++i) {
          if (i < count)
            sums[i] += Sum(inputs[i]) * weight(filter + i, filters.offset(filter + i, tap) + c);
        }
      }
    });
    finish_plainly(conv.epilogue, conv.type, sums, pixel, filter, count);
  }

  CONVPACK_PORTABLE Sum weight(int filter, int offset) const {
    if (!kIsByte<Weight> || conv.epilogue.bytes.weight_zeros == nullptr)
      return static_cast<const Weight*>(conv.weights)[offset];
    return load_any<int>(DataType::kUInt4, conv.weights, offset) -
           conv.epilogue.bytes.weight_zeros[filter];
  }
};

template <class Function>
void with_plain_output(const Convolution& conv, const Function& function) {
  if (conv.type == DataType::kFloat64) return function(PlainOutput<double, double>{conv});
  conv.is_wide() ? function(PlainOutput<int64_t, int16_t>{conv})
                 : function(PlainOutput<int, int8_t>{conv});
}

}  // namespace convpack
