// Convolutions that stand for several layers, one layer after another.
#include <vector>

#include "kernels/reference/for_each_output.h"
#include "kernels/reference/kernels.h"

namespace convpack::reference {
namespace {

// A dense, channels-last batch of elements of up to 32 bits.
struct Scratch : Image {
  Scratch(int images, int channels, int height, int width)
      : Image{nullptr, images,           channels, height, width, height * width * channels,
              1,       width * channels, channels},
        elements(size_t{1} * images * channels * height * width) {
    data = elements.data();
  }

  std::vector<uint32_t> elements;
};

// One image at a time, so that the offsets into a layer's wider result still fit an int.
Convolution one_image(Convolution conv, int n) {
  const auto select = [n](Image& image, DataType type) {
    image.data = static_cast<char*>(image.data) + int64_t{n} * image.stride_n * size_of(type);
    image.n = 1;
  };
  select(conv.x, conv.conversion() ? conv.conversion()->type : conv.type);
  select(conv.epilogue.y, conv.type), select(conv.epilogue.residual, conv.type);
  conv.variation = nullptr;
  return conv;
}

template <class T>
void convolve_prepared(const Convolution& conv, int n) {
  const Join whole{{conv.x}};
  const Join& join = conv.has<Join>() ? *conv.part<Join>() : whole;
  const Scratch x(1, conv.x.c, conv.x.h, conv.x.w);
  const PixelIndexer indexer(x.h, x.w);
  for (int index = 0; index < x.pixels(); ++index) {
    const Pixel pixel = indexer(index), source{n, pixel.h, pixel.w};
    int channel = 0;
    for (const Image& part : join.inputs) {
      const bool is_last = &part == &join.inputs.back();
      for (int c = 0; c < part.c; ++c, ++channel) {
        float value = *part.at<const T>(is_last ? join.last_window.origin(source) : source, c);
        if (join.norm != nullptr)
          value = larger(value * join.norm[channel] + join.norm[x.c + channel], 0);
        if (conv.has<Gate>())
          value *= static_cast<float>(
              static_cast<const T*>(conv.part<Gate>()->factors)[n * x.c + channel]);
        *x.at<T>(pixel, channel) = value;
      }
    }
  }
  Convolution plain = one_image(conv, n);
  plain.x = x;
  run(plain);
}

void pointwise(DataType type, const Image& x, const void* weights, const Epilogue& epilogue) {
  run(Convolution{type, x, weights, x.c, Window{}, /*groups=*/1, epilogue});
}

Epilogue epilogue_of(const InnerLayer& layer, const Image& y) {
  return Epilogue{y, {}, layer.table, layer.activation};
}

void convolve_standardized(const PixelNorm& norm, const Convolution& conv) {
  const Scratch x(1, conv.x.c, conv.x.h, conv.x.w);
  std::vector<float> table(2 * x.c);
  std::fill_n(table.begin(), x.c, 1.f);
  const auto rows = [&](void* data) { return Image{data, x.pixels(), x.c, 1, 1, x.c, 1}; };
  run(Standardization{conv.type,
                      conv.type,
                      rows(conv.x.data),
                      {rows(x.data), {}, table.data()},
                      x.c,
                      /*groups=*/1,
                      Measure::kDeviation,
                      norm.epsilon});
  pointwise(conv.type, x, conv.weights, conv.epilogue);
}

void convolve_hidden(const HiddenLayer& hidden, const Convolution& conv) {
  const Scratch middle(1, hidden.channels, conv.x.h, conv.x.w);
  pointwise(conv.type, conv.x, hidden.layer.weights, epilogue_of(hidden.layer, middle));
  pointwise(conv.type, middle, conv.weights, conv.epilogue);
}

void convolve_block(const DepthwiseBlock& block, Convolution conv) {
  const Epilogue last = conv.epilogue;
  const Scratch expanded(1, conv.groups, conv.x.h, conv.x.w),
      filtered(1, conv.groups, last.y.h, last.y.w);
  if (block.expansion.weights != nullptr) {
    pointwise(conv.type, conv.x, block.expansion.weights, epilogue_of(block.expansion, expanded));
    conv.x = expanded;
  }
  if (block.projection != nullptr) conv.epilogue = epilogue_of(block.depthwise, filtered);
  run(conv);
  if (block.projection != nullptr) pointwise(conv.type, filtered, block.projection, last);
}

void convolve_stem(const StemEnds& ends, Convolution conv) {
  const Scratch converted(ends.before.has_value(), conv.x.c, conv.x.h, conv.x.w);
  if (ends.before) {
    const Image& x = conv.x;
    for_each_output(converted, [&](Pixel pixel, int c) {
      const float value =
          load_any<float>(ends.before->type, x.data, x.offset(pixel) + c * x.stride_c);
      store_any<float, 1>(
          conv.type, converted.data, converted.offset(pixel) + c,
          {is_integer(conv.type) ? ends.before->quantizer(value)
                                 : value * ends.before->scale[c] + ends.before->bias[c]});
    });
    conv.x = converted;
  }
  if (!ends.after) return run(conv);
  const PoolAfter& after = *ends.after;
  const Image y = conv.epilogue.y;
  const Scratch result(1, y.c, after.height, after.width);
  conv.epilogue.y = result;
  run(conv);
  run(Pooling{conv.type, result, y, after.window, Reduction::kMax, /*count_padding=*/false});
}

template <class T>
std::vector<float> apply_layer(const InnerLayer& layer, int filters, const std::vector<float>& x) {
  std::vector<float> y;
  for (int filter = 0; filter < filters; ++filter) {
    const T* weights = static_cast<const T*>(layer.weights) +
                       filter * round_up<size_t>(x.size(), kFilterAlignment);
    float sum[1] = {};
    for (size_t i = 0; i < x.size(); ++i) sum[0] += x[i] * static_cast<float>(weights[i]);
    sum[0] = sum[0] * layer.table[filter] + layer.table[filters + filter];
    layer.activation.apply(sum);
    y.push_back(sum[0]);
  }
  return y;
}

}  // namespace

void convolve_layers(const Convolution& conv) {
  for (int n = 0; n < conv.epilogue.y.n; ++n) {
    if (conv.has<DepthwiseBlock>()) {
      convolve_block(*conv.part<DepthwiseBlock>(), one_image(conv, n));
    } else if (conv.has<HiddenLayer>()) {
      convolve_hidden(*conv.part<HiddenLayer>(), one_image(conv, n));
    } else if (conv.has<PixelNorm>()) {
      convolve_standardized(*conv.part<PixelNorm>(), one_image(conv, n));
    } else if (conv.has<StemEnds>()) {
      convolve_stem(*conv.part<StemEnds>(), one_image(conv, n));
    } else {
      with_half_type(conv.type,
                     [&](auto element) { convolve_prepared<decltype(element)>(conv, n); });
    }
  }
}

// Any pixels with the right mean will do, so each is that mean.
void convolve_and_average(Convolution conv) {
  const Image y = conv.epilogue.y, means = std::exchange(conv.partial_means, {});
  run(conv);
  with_half_type(conv.type, [&](auto element) {
    using T = decltype(element);
    for (int n = 0; n < y.n; ++n) {
      for (int c = 0; c < y.c; ++c) {
        double sum = 0;
        for (int i = 0; i < y.h * y.w; ++i) sum += float(*y.at<T>({n, i / y.w, i % y.w}, c));
        for (int i = 0; i < means.h * means.w; ++i)
          *means.at<T>({n, i / means.w, i % means.w}, c) = float(sum / (y.h * y.w));
      }
    }
  });
}

void run(const Excitation& e) {
  with_float_type(e.type, [&](auto element) {
    using T = decltype(element);
    const int pixels = e.x.h * e.x.w;
    for (int n = 0; n < e.x.n; ++n) {
      std::vector<float> means(e.x.c);
      const T* x = e.x.at<const T>({n, 0, 0}, 0);
      for (int i = 0; i < pixels * e.x.c; ++i) means[i % e.x.c] += static_cast<float>(x[i]);
      for (float& mean : means) mean /= pixels;
      const auto gate = apply_layer<T>(e.excite, e.x.c, apply_layer<T>(e.squeeze, e.hidden, means));
      for (int c = 0; c < e.x.c; ++c) *e.y.at<T>({n, 0, 0}, c) = gate[c];
    }
  });
}

}  // namespace convpack::reference
