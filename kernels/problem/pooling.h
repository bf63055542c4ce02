#pragma once

#include <cmath>

#include "kernels/problem/window.h"

namespace convpack {

enum class Reduction { kMax, kAverage };

struct Pooling {
  DataType type;
  Image x, y;
  Window window;
  Reduction reduction;
  bool count_padding;

  bool allows_vectors() const {
    return x.has_runs_of(run_bytes(type), type) && y.has_runs_of(run_bytes(type), type);
  }
};

// The running maximum or sum of `Width` channels.
template <int Width>
struct PoolTotal {
  float value[Width];
  Reduction reduction;

  CONVPACK_PORTABLE explicit PoolTotal(Reduction kind) : reduction(kind) {
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) value[i] = kind == Reduction::kMax ? -INFINITY : 0.f;
  }

  template <class Values>
  CONVPACK_PORTABLE void include(const Values& x) {
    if (reduction == Reduction::kMax) {
      CONVPACK_UNROLL
      for (int i = 0; i < Width; ++i) value[i] = larger(value[i], x[i]);
    } else {
      CONVPACK_UNROLL
      for (int i = 0; i < Width; ++i) value[i] += x[i];
    }
  }

  template <class T>
  CONVPACK_PORTABLE void store(T* target, int count) {
    if (reduction == Reduction::kAverage) {
      const float share = count > 0 ? 1.f / count : 0.f;
      CONVPACK_UNROLL
      for (int i = 0; i < Width; ++i) value[i] *= share;
    }
    Run<T, Width>::rounded(value).store(target);
  }
};

template <class T, int Width>
struct PooledOutput {
  Pooling pool;

  CONVPACK_PORTABLE void operator()(Pixel pixel, int channel) const {
    // Columns load in groups, so that their latencies overlap.
    constexpr int kGroup = 3;
    const Window& window = pool.window;
    const Pixel origin = window.origin(pixel);
    PoolTotal<Width> total(pool.reduction);
    int count = 0;
    for (int r = 0; r < window.h.size; ++r) {
      for (int first = 0; first < window.w.size; first += kGroup) {
        Run<T, Width> x[kGroup];
        bool inside[kGroup];
        CONVPACK_UNROLL
        for (int i = 0; i < kGroup; ++i) {
          const Pixel source = window.tap(origin, r, first + i);
          const bool in_window = first + i < window.w.size;
          inside[i] = in_window && pool.x.contains(source.h, source.w);
          x[i] = Run<T, Width>::load_or_zero(pool.x.at<const T>(source, channel), inside[i]);
          count += pool.count_padding ? in_window && in_padded_image(source) : inside[i];
        }
        CONVPACK_UNROLL
        for (int i = 0; i < kGroup; ++i) {
          if (inside[i]) total.include(x[i]);
        }
      }
    }
    total.store(pool.y.at<T>(pixel, channel), count);
  }

 private:
  // With ceil_mode, the last window can reach past the padding too.
  CONVPACK_PORTABLE bool in_padded_image(Pixel source) const {
    return source.h < pool.x.h + pool.window.h.pad_after &&
           source.w < pool.x.w + pool.window.w.pad_after;
  }
};

}  // namespace convpack
