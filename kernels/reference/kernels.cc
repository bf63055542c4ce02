#include "kernels/reference/kernels.h"

#include "kernels/problem/plain_outputs.h"
#include "kernels/reference/for_each_output.h"

namespace convpack::reference {

namespace {

void run_chained(const Convolution& conv) {
  Convolution own = conv;
  own.variation = nullptr;
  std::vector<char> residual;
  if (conv.shortcut()) {
    Convolution first = conv.preceding();
    Image& y = first.epilogue.y;
    residual.resize(y.offset({y.n - 1, y.h - 1, y.w - 1}) + y.c);
    y.data = own.epilogue.residual.data = residual.data();
    run(first);
  }
  run(own);
  if (conv.next()) run(conv.following());
}

}  // namespace

void run(const Convolution& conv) {
  if (conv.partial_means.data != nullptr) return convolve_and_average(conv);
  if (conv.has<Chained>()) return run_chained(conv);
  if (conv.variation != nullptr && !conv.has<ShiftMap>() && !conv.has<Planes>())
    return convolve_layers(conv);
  const Image& y = conv.epilogue.y;
  if (conv.is_wide() || conv.is_mixed()) {
    return with_plain_output(conv, [&](const auto& output) { for_each_output(y, output, 2); });
  }
  if (conv.has<Planes>()) {
    return with_float_type(conv.type, [&](auto element) {
      for_each_output(y, VolumeOutput<decltype(element), 1>{conv});
    });
  }
  with_element_type(conv.type, [&](auto element) {
    using T = decltype(element);
    if (conv.has<ShiftMap>()) {
      for_each_output(y, ShiftConvOutput<T>{conv});
    } else if (conv.depthwise()) {
      for_each_output(y, DepthwiseOutput<T, 1>{conv});
    } else {
      for_each_output(y, DenseOutput<T>{conv});
    }
  });
}

void run(const Requantizing& requantizing) {
  const Image& y = requantizing.y.image;
  bits_of(requantizing.y.type) == 4 ? for_each_output(y, RequantizedOutput<2>{requantizing}, 2)
                                    : for_each_output(y, RequantizedOutput<1>{requantizing});
}

void run(const Normalization& norm) {
  with_float_type(norm.type, [&](auto element) {
    for_each_output(norm.epilogue.y, NormalizedOutput<decltype(element), 1>{norm});
  });
}

void run(const Pooling& pooling) {
  with_element_type(pooling.type, [&](auto element) {
    for_each_output(pooling.y, PooledOutput<decltype(element), 1>{pooling});
  });
}

void run(const Shifting& shifting) {
  with_element_type(shifting.type, [&](auto element) {
    for_each_output(shifting.y, ShiftedOutput<decltype(element), 1>{shifting});
  });
}

void run(const Mapping& mapping) {
  for (int item = 0; item < mapping.walk.items; ++item) {
    mapping.width == 8 ? mapping.compute<8, kMaxRank + 1>(item)
                       : mapping.compute<4, kMaxRank + 1>(item);
  }
}

void run(const Resampling& r) {
  const auto compute = r.most_taps() == 1   ? &Resampling::compute<void, 1>
                       : r.most_taps() == 2 ? &Resampling::compute<void, 2>
                                            : &Resampling::compute<void, 4>;
  for (int item = 0; item < r.walk.items; ++item) (r.*compute)(item);
}

void run(const Reducing& r) {
  // Several partial sums, as on the GPU, keep a long sum's digits.
  const int sharers = std::min(r.inner.items, 256);
  for (int item = 0; item < r.outer.items; ++item) {
    const auto position = r.outer.at(item);
    const int start = position.along(r.x_strides);
    Reducing::Total total{-INFINITY, 0};
    for (int sharer = 0; sharer < sharers; ++sharer)
      total = r.combined(total, r.gather(start, sharer, sharers));
    r.write(total, start, position.along(r.y_strides), 0, 1);
  }
}

}  // namespace convpack::reference
