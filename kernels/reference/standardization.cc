#include <vector>

#include "kernels/problem/any_type.h"
#include "kernels/reference/kernels.h"

namespace convpack::reference {

namespace {

void add_rows(const Standardization& s) {
  with_float_type(s.type, [&](auto element) {
    using T = decltype(element);
    for (int n = 0; n < s.x.n; ++n) {
      for (int c = 0; c < s.x.c; ++c) {
        *s.sums.at<T>({n, 0, 0}, c) = float(*s.x.at<T>({s.order.source_of(n), 0, 0}, c)) +
                                      float(*s.addend.at<T>({n, 0, 0}, c));
      }
    }
  });
}

}  // namespace

void run(const Standardization& s) {
  if (s.sums.data != nullptr) add_rows(s);
  const int width = s.channels / s.groups;
  const double count = 1.0 * width * s.x.w;
  for (int n = 0; n < s.x.n; ++n) {
    const Image& source = s.sums.data != nullptr ? s.sums : s.x;
    const int row = s.sums.data != nullptr ? n : s.order.source_of(n);
    const auto x = [&](int pixel, int channel) {
      return load_any<float>(s.x_type, source.data, source.offset({row, 0, pixel}) + channel);
    };
    std::vector<Standardization::Factors> factors;
    for (int first = 0; first < s.channels; first += width) {
      const auto sum_of = [&](const auto& term) {
        double sum = 0;
        for (int pixel = 0; pixel < s.x.w; ++pixel) {
          for (int i = 0; i < width; ++i) sum += term(x(pixel, first + i));
        }
        return sum;
      };
      const double mean = sum_of([](double value) { return value; }) / count;
      const double spread = sum_of([&](double value) { return (value - mean) * (value - mean); });
      factors.push_back(s.factors_of({float(mean), float(spread)}, count));
    }
    with_float_type(s.type, [&](auto element) {
      for (int pixel = 0; pixel < s.x.w; ++pixel) {
        for (int channel = 0; channel < s.x.c; ++channel) {
          float value[] = {0};
          if (channel < s.channels) {
            const auto [center, factor] = factors[channel / width];
            value[0] = (x(pixel, channel) - center) * factor;
          }
          using T = decltype(element);
          const Pixel own = s.pixel_of(n, pixel);
          s.epilogue.finish<T>(value, own, channel);
          s.reflect(Run<T, 1>::load(s.epilogue.y.at<T>(own, channel)), own, channel);
        }
      }
    });
  }
}

}  // namespace convpack::reference
