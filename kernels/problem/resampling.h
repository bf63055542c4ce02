// Resize, Pad and Gather: along each of up to three axes, an output reads a few nearby inputs.
#pragma once

#include <algorithm>

#include "kernels/problem/strided.h"
#include "kernels/problem/volume.h"

namespace convpack {

enum class Sampling {
  kSame,
  kNearest,
  kLinear,
  kCubic,
  kConstant,
  kReflect,
  kEdge,
  kWrap,
  kListed
};

// As in ONNX's Resize.
enum class Coordinates { kHalfPixel, kSymmetric, kPytorch, kAlignCorners, kAsymmetric };
enum class Rounding { kFloor, kCeil, kPreferFloor, kPreferCeil };

template <int Count>
struct Taps {
  int index[Count];  // The first is negative where the output is the fill.
  float weight[Count];
};

struct AxisSampler {
  CONVPACK_PORTABLE int taps() const {
    return sampling == Sampling::kLinear ? 2 : sampling == Sampling::kCubic ? 4 : 1;
  }

  // `Count` is at least `taps()`.
  template <int Count>
  CONVPACK_PORTABLE Taps<Count> at(int output) const {
    if constexpr (Count >= 2) {
      if (sampling == Sampling::kLinear) {
        const float place = fminf(fmaxf(position(output), 0.f), inputs - 1);
        const int first = clamped(int(place));
        return {{first, clamped(first + 1)}, {1.f - (place - first), place - first}};
      }
    }
    if constexpr (Count == 4) {
      if (sampling == Sampling::kCubic) {
        const float place = position(output), t = place - floorf(place), a = cubic;
        const int second = int(floorf(place));
        const auto near = [a](float d) { return ((a + 2) * d - (a + 3)) * d * d + 1; };
        const auto far = [a](float d) { return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a; };
        return {{clamped(second - 1), clamped(second), clamped(second + 1), clamped(second + 2)},
                {far(t + 1), near(t), near(1 - t), far(2 - t)}};
      }
    }
    return {{source(output)}, {1.f}};
  }

  Sampling sampling = Sampling::kSame;
  int inputs = 1, outputs = 1;
  Coordinates coordinates = Coordinates::kAsymmetric;
  Rounding rounding = Rounding::kFloor;
  float scale = 1, cubic = 0;
  int before = 0;  // Of padding.
  const int* list = nullptr;

 private:
  CONVPACK_PORTABLE int clamped(int index) const {
    return index < 0 ? 0 : index < inputs ? index : inputs - 1;
  }

  // In ONNX Runtime's order of operations, so that ties fall as they do there.
  CONVPACK_PORTABLE float position(int output) const {
    const float index = output;
    if (coordinates == Coordinates::kAsymmetric) return output == 0 ? 0 : index / scale;
    if (coordinates == Coordinates::kAlignCorners)
      return outputs == 1 ? 0 : index * (inputs - 1.f) / (outputs - 1.f);
    if (coordinates == Coordinates::kPytorch && outputs == 1) return 0;
    const float offset = coordinates == Coordinates::kSymmetric
                             ? inputs / 2.f * (1 - outputs / (scale * inputs))
                             : 0;
    return offset + (index + 0.5f) / scale - 0.5f;
  }

  CONVPACK_PORTABLE int source(int output) const {
    if (sampling == Sampling::kSame) return output;
    if (sampling == Sampling::kListed) return list[output] + (list[output] < 0 ? inputs : 0);
    if (sampling == Sampling::kNearest) {
      const float place = position(output), below = floorf(place), rest = place - below;
      const bool rises = rounding == Rounding::kCeil ? rest > 0
                         : rounding == Rounding::kPreferFloor
                             ? rest > 0.5f
                             : rounding != Rounding::kFloor && rest >= 0.5f;
      return clamped(int(below) + rises);
    }
    const int index = output - before;
    if (in_range(index, inputs)) return index;
    if (sampling == Sampling::kConstant) return -1;
    if (sampling == Sampling::kEdge || inputs == 1) return clamped(index);
    const int64_t period = sampling == Sampling::kWrap ? inputs : 2 * (inputs - int64_t{1});
    const int64_t phase = (index % period + period) % period;
    return phase < inputs ? phase : period - phase;
  }
};

// The strides of x and y are along the runs of channels, the three sampled axes from the innermost
// on, and the batch. y has zeros from `channels` up to `padded_channels`.
struct Resampling {
  static constexpr int kWidth = 8;

  static Strided strided(const Volume& v, const Format& format) {
    return {v.data, format, v.stride_c, {0, v.stride_w, v.stride_h, v.stride_d, v.stride_n}};
  }

  int most_taps() const { return std::max({axes[0].taps(), axes[1].taps(), axes[2].taps()}); }

  // `Element` is that of both x and y, or void.
  template <class Element, int Count>
  CONVPACK_PORTABLE void compute(int item) const {
    const auto [first, second, third, fourth, n] = walk.at<5>(item).coordinates;
    const int run = runs_first ? first : fourth;
    const int column = runs_first ? second : first, row = runs_first ? third : second;
    const int plane = runs_first ? fourth : third, count = channels - run * kWidth;
    float sums[kWidth] = {};
    if (count > 0) {
      add_taps<Element>(sums, run * x.strides[0] + n * x.strides[4], count,
                        axes[0].at<Count>(column), axes[1].at<Count>(row),
                        axes[2].at<Count>(plane));
    }
    if (count < kWidth) {
      CONVPACK_UNROLL
      for (int i = 0; i < kWidth; ++i) sums[i] = i < count ? sums[i] : 0.f;
    }
    const int offset = run * y.strides[0] + column * y.strides[1] + row * y.strides[2] +
                       plane * y.strides[3] + n * y.strides[4];
    if constexpr (std::is_void_v<Element>) {
      y.store(sums, offset, padded_channels - run * kWidth);
    } else {
      y.store_as<Element>(sums, offset, padded_channels - run * kWidth);
    }
  }

  // Fills in the rest from x, y, the axes and the channels.
  void arrange(int batch, int readable_channels) {
    const int runs = ceil_div(padded_channels, kWidth);
    x.strides[0] = runs > 1 ? kWidth * x.step : 0, y.strides[0] = runs > 1 ? kWidth * y.step : 0;
    x.find_runs(kWidth, readable_channels, 5), y.find_runs(kWidth, padded_channels, 5);
    runs_first = y.step == 1;
    if (runs_first) walk.append(runs);
    for (const AxisSampler& axis : axes) walk.append(axis.outputs);
    if (!runs_first) walk.append(runs);
    walk.append(batch);
  }

  Strided x, y;
  AxisSampler axes[3];
  int channels = 1, padded_channels = 1;
  float fill = 0;
  AxisWalk walk;
  bool runs_first = true;  // Neighbouring threads write neighbouring memory.

 private:
  template <class Element, int Count>
  CONVPACK_PORTABLE void add_taps(float (&sums)[kWidth], int start, int count, Taps<Count> columns,
                                  Taps<Count> rows, Taps<Count> planes) const {
    const auto load = [&](float (&values)[kWidth], int offset) {
      if constexpr (std::is_void_v<Element>) {
        x.load(values, offset, count);
      } else {
        x.load_as<Element>(values, offset, count);
      }
    };
    if ((columns.index[0] | rows.index[0] | planes.index[0]) < 0) {
      CONVPACK_UNROLL
      for (float& sum : sums) sum = fill;
    } else if constexpr (Count == 1) {
      load(sums, start + columns.index[0] * x.strides[1] + rows.index[0] * x.strides[2] +
                     planes.index[0] * x.strides[3]);
    } else {
      const int width = axes[0].taps(), height = axes[1].taps(), depth = axes[2].taps();
      // Only the four taps of a bilinear image are worth unrolling.
      constexpr int kUnrolled = Count == 2 ? 4 : 1;
      for (int outer = 0; outer < depth * Count * Count; outer += kUnrolled) {
        const int k = outer / (Count * Count);
        const int plane = Count == 2 ? (k ? planes.index[1] : planes.index[0]) : planes.index[k];
        const float share =
            Count == 2 ? (k ? planes.weight[1] : planes.weight[0]) : planes.weight[k];
        CONVPACK_UNROLL
        for (int inner = 0; inner < kUnrolled; ++inner) {
          const int tap = Count == 2 ? inner : outer % (Count * Count);
          const int i = tap % Count, j = tap / Count;
          if (i >= width || j >= height) continue;
          float values[kWidth];
          load(values, start + columns.index[i] * x.strides[1] + rows.index[j] * x.strides[2] +
                           plane * x.strides[3]);
          const float weight = columns.weight[i] * rows.weight[j] * share;
          CONVPACK_UNROLL
          for (int c = 0; c < kWidth; ++c) sums[c] += weight * values[c];
        }
      }
    }
  }
};

}  // namespace convpack
