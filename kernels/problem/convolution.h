#pragma once

#include "kernels/problem/epilogue.h"
#include "kernels/problem/overhang.h"
#include "kernels/problem/variation.h"

namespace convpack {

// Dense filters are padded with zeros to a multiple of this, so that each starts 16-byte aligned.
constexpr int kFilterAlignment = 8, kByteFilterAlignment = 16;

// Depthwise weights are [taps, filters]; all others are [filters, taps * channels of a group].
constexpr bool is_depthwise(int64_t channels, int64_t groups) {
  return groups > 1 && groups == channels;
}

struct Convolution {
  DataType type;
  Image x;
  const void* weights;
  int filter_stride;  // Between the starts of two dense filters.
  Window window;
  int groups;
  Epilogue epilogue;

  const Variation* variation = nullptr;  // In host memory.
  bool has_constant_weights = false;     // No kernel writes them.

  // A few pixels for each image, whose mean is that of y. They spare a global average from reading
  // y. Only the rolling kernel writes them, and its pieces decide how many there are.
  bool wants_partial_means = false;
  Image partial_means;

  template <class Part>
  const Part* part() const {
    return std::get_if<Part>(variation);
  }

  template <class Part>
  bool has() const {
    return part<Part>() != nullptr;
  }

  // With no layers, if there is none.
  DepthwiseBlock block() const {
    return has<DepthwiseBlock>() ? *part<DepthwiseBlock>() : DepthwiseBlock{};
  }
  bool expands() const { return block().expansion.weights != nullptr; }
  bool projects() const { return block().projection != nullptr; }

  // With the epilogue's table, if that layer is the last.
  InnerLayer depthwise_layer() const {
    return projects() ? block().depthwise : InnerLayer{weights, epilogue.table};
  }

  const NextLayer* next() const {
    return has<Chained>() && part<Chained>()->next ? &*part<Chained>()->next : nullptr;
  }

  const Shortcut* shortcut() const {
    return has<Chained>() && part<Chained>()->shortcut ? &*part<Chained>()->shortcut : nullptr;
  }

  // Those two, as problems of their own.
  Convolution following() const {
    return {type, epilogue.y, next()->weights, next()->filter_stride, {}, 1, next()->epilogue};
  }

  Convolution preceding() const {
    const auto& [from, own_window, own_weights, stride, own_epilogue] = *shortcut();
    return {type, from, own_weights, stride, own_window, 1, own_epilogue};
  }

  const PoolAfter* pool_after() const {
    return has<StemEnds>() && part<StemEnds>()->after ? &*part<StemEnds>()->after : nullptr;
  }

  const Conversion* conversion() const {
    return has<StemEnds>() && part<StemEnds>()->before ? &*part<StemEnds>()->before : nullptr;
  }

  // The table of a Join that has a norm, or null.
  const float* norm_before() const { return has<Join>() ? part<Join>()->norm : nullptr; }

  // Whether the pixels change between their loads and their products.
  bool adjusts_pixels() const { return has<Gate>() || has<PixelNorm>() || norm_before(); }

  // Whether the operands are packed or the result changes type, which few kernels can do.
  bool is_mixed() const {
    return bits_of(type) == 4 || epilogue.bytes.weight_zeros != nullptr ||
           epilogue.bytes.writes_floats;
  }

  // Whether the sums take 64 bits.
  bool is_wide() const {
    return type == DataType::kFloat64 || (is_integer(type) && bits_of(type) == 16);
  }

  // Otherwise it needs plain_epilogue.h. Fixed point has no integer bias.
  bool has_usual_epilogue() const {
    return !is_mixed() && (!is_wide() || epilogue.bytes.bias != nullptr);
  }

  Planes planes_or_one() const {
    return has<Planes>() ? *part<Planes>() : Planes::one(epilogue.y.h);
  }
  int taps() const { return window.taps() * (has<Planes>() ? part<Planes>()->window.size : 1); }

  bool depthwise() const { return is_depthwise(x.c, groups); }
  int group_channels() const { return x.c / groups; }
  int group_filters() const { return epilogue.y.c / groups; }
  int depth() const { return taps() * group_channels(); }
  int padded_depth() const {
    return round_up(depth(), size_of(type) == 1 ? kByteFilterAlignment : kFilterAlignment);
  }

  bool pads_with_zero_point() const {
    return epilogue.bytes.x_zero_point != 0 && window.has_padding();
  }

  bool can_pad_with_zeros() const { return !pads_with_zero_point() || epilogue.bytes.edge_biases; }

  CONVPACK_PORTABLE const int* edge_biases_at(const Overhangs& overhangs, Pixel output) const {
    return epilogue.bytes.edge_biases + overhangs.at(output, x) * epilogue.y.c;
  }

  // What a source outside the image reads.
  template <class T>
  CONVPACK_PORTABLE T padding() const {
    if constexpr (std::is_integral_v<T>)
      return static_cast<T>(epilogue.bytes.x_zero_point);
    else
      return T{};
  }
};

// One output of a dense or grouped convolution, with no regard for speed.
template <class T>
struct DenseOutput {
  Convolution conv;
  Overhangs overhangs{conv.window};

  void operator()(Pixel pixel, int filter) const {
    const int channels = conv.group_channels();
    const int first_channel = filter / conv.group_filters() * channels;
    const auto* weights =
        static_cast<const WeightOf<T>*>(conv.weights) + filter * conv.filter_stride;
    const Pixel origin = conv.window.origin(pixel);
    const bool pads = kIsByte<T> && conv.epilogue.bytes.edge_biases == nullptr;
    SumOf<T> sum[1] = {};
    if (kIsByte<T> && !pads)
      sum[0] = int(uint32_t(conv.edge_biases_at(overhangs, pixel)[filter]) -
                   conv.epilogue.bytes.bias[filter]);
    for (int r = 0; r < conv.window.h.size; ++r) {
      for (int s = 0; s < conv.window.w.size; ++s, weights += channels) {
        const Pixel source = conv.window.tap(origin, r, s);
        const bool inside = conv.x.contains(source.h, source.w);
        if (!inside && !pads) continue;
        for (int c = 0; c < channels; ++c) {
          const T x = inside ? *conv.x.at<const T>(source, first_channel + c) : conv.padding<T>();
          sum[0] += static_cast<SumOf<T>>(x) * static_cast<SumOf<T>>(weights[c]);
        }
      }
    }
    conv.epilogue.finish<T>(sum, pixel, filter);
  }
};

// `Width` channels of one pixel of a depthwise convolution with any window.
// More than one needs vector access, and `Multiplier` times as many filters as channels.
template <class T, int Width, int Multiplier = 1>
struct DepthwiseOutput {
  using Channels = Run<T, Width / Multiplier>;

  Convolution conv;
  Divisor filters_per_channel{conv.group_filters()};

  CONVPACK_PORTABLE void operator()(Pixel pixel, int filter) const {
    const int channel = filters_per_channel.divide(filter).quotient;
    const auto* weights = static_cast<const WeightOf<T>*>(conv.weights) + filter;
    const Pixel origin = conv.window.origin(pixel);
    SumOf<T> sums[Width] = {};
    for (int r = 0; r < conv.window.h.size; ++r) {
      for (int s = 0; s < conv.window.w.size; ++s, weights += conv.epilogue.y.c) {
        const Pixel source = conv.window.tap(origin, r, s);
        const bool inside = conv.x.contains(source.h, source.w);
        auto x = Channels::load_or_zero(conv.x.at<const T>(source, channel), inside);
        if (std::is_integral_v<T> && !inside) x = Channels::filled(conv.padding<T>());
        const auto weight = Run<WeightOf<T>, Width>::load(weights);
        CONVPACK_UNROLL
        for (int i = 0; i < Width; ++i) {
          sums[i] += static_cast<SumOf<T>>(x.element[i / Multiplier]) *
                     static_cast<SumOf<T>>(weight.element[i]);
        }
      }
    }
    if constexpr (kIsShort<T>) {
      float values[Width];
      CONVPACK_UNROLL
      for (int i = 0; i < Width; ++i)
        values[i] = conv.epilogue.bytes.biased_wide(sums[i], filter + i);
      conv.epilogue.finish<T>(values, pixel, filter);
    } else {
      conv.epilogue.finish<T>(sums, pixel, filter);
    }
  }
};

}  // namespace convpack
