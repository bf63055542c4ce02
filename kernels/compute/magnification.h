// Enlarges images by whole factors, as ONNX's Resize does.
#pragma once

#include <cmath>

#include "kernels/compute/image.h"

namespace convpack {

// The last three interpolate linearly, and differ in where an output pixel lies in the input.
enum class Sampling { kNearest, kHalfPixel, kAlignCorners, kAsymmetric };

struct Magnification {
  DataType type;
  Image x, y;
  Divisor factor_h, factor_w;
  Sampling sampling;
};

template <class T, int Width>
struct MagnifiedOutput {
  Magnification m;

  CONVPACK_PORTABLE void operator()(Pixel pixel, int channel) const {
    const auto read = [&](int h, int w) {
      return Run<T, Width>::load(m.x.at<const T>({pixel.n, h, w}, channel));
    };
    T* target = m.y.at<T>(pixel, channel);
    if (m.sampling == Sampling::kNearest) {
      return read(m.factor_h.divide(pixel.h).quotient, m.factor_w.divide(pixel.w).quotient)
          .store(target);
    }
    const Neighbours rows = neighbours(pixel.h, m.x.h, m.y.h, m.factor_h.value());
    const Neighbours columns = neighbours(pixel.w, m.x.w, m.y.w, m.factor_w.value());
    const auto a = read(rows.first, columns.first), b = read(rows.first, columns.second);
    const auto c = read(rows.second, columns.first), d = read(rows.second, columns.second);
    float values[Width];
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) {
      values[i] = rows.mix(columns.mix(a[i], b[i]), columns.mix(c[i], d[i]));
    }
    Run<T, Width>::rounded(values).store(target);
  }

 private:
  struct Neighbours {
    CONVPACK_PORTABLE float mix(float a, float b) const { return (1.f - share) * a + share * b; }

    int first, second;
    float share;
  };

  CONVPACK_PORTABLE Neighbours neighbours(int output, int inputs, int outputs, int factor) const {
    const float index = output;
    float position = index / factor;
    if (m.sampling == Sampling::kHalfPixel) position = (index + 0.5f) / factor - 0.5f;
    if (m.sampling == Sampling::kAlignCorners && outputs > 1) {
      position = index * (inputs - 1) / (outputs - 1);
    }
    position = fminf(fmaxf(position, 0.f), inputs - 1);
    // A float cannot hold every int, so the clamp above is not enough.
    const int first = static_cast<int>(position) < inputs ? static_cast<int>(position) : inputs - 1;
    return {first, first + (first + 1 < inputs), position - first};
  }
};

}  // namespace convpack
