// A reduction or a softmax over any axes. Several threads may share the elements of one result.
#pragma once

#include "kernels/problem/strided.h"

namespace convpack {

enum class Reducer { kMean, kSum, kMax, kMin, kSumSquares, kSoftmax, kLogSoftmax };

struct Reducing {
  static constexpr int kWidth = 8;

  // For a softmax, `sum` is that of the exponentials, relative to `extreme`.
  struct Total {
    float extreme, sum;
  };

  CONVPACK_PORTABLE bool is_softmax() const { return reducer >= Reducer::kSoftmax; }

  CONVPACK_PORTABLE Total combined(Total a, Total b) const {
    const float extreme = larger(a.extreme, b.extreme);
    if (!is_softmax()) return {extreme, a.sum + b.sum};
    return {extreme,
            a.sum * expf(a.extreme - finite(extreme)) + b.sum * expf(b.extreme - finite(extreme))};
  }

  // Over every `sharers`th run of the elements that start at `start`.
  CONVPACK_PORTABLE Total gather(int start, int sharer, int sharers) const {
    Total total{-INFINITY, 0};
    const float sign = reducer == Reducer::kMin ? -1 : 1;
    for (int item = sharer; item < inner.items; item += sharers) {
      const auto position = inner.at<kInnerRank>(item);
      const int count = columns - kWidth * position.coordinates[0];
      if (count <= 0) continue;
      float values[kWidth];
      x.load(values, start + position.along(x.strides), count);
      if (reducer == Reducer::kSumSquares) {
        CONVPACK_UNROLL
        for (float& value : values) value *= value;
      }
      Total own{-INFINITY, 0};
      CONVPACK_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        if (i < count) own.extreme = larger(own.extreme, sign * values[i]);
      }
      CONVPACK_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        if (i < count) own.sum += is_softmax() ? expf(values[i] - finite(own.extreme)) : values[i];
      }
      total = combined(total, own);
    }
    return total;
  }

  CONVPACK_PORTABLE void write_result(Total total, int y_start) const {
    float result[] = {reducer == Reducer::kMean  ? total.sum / elements
                      : reducer == Reducer::kMax ? total.extreme
                      : reducer == Reducer::kMin ? -total.extreme
                                                 : total.sum};
    y.store(result, y_start, 1);
  }

  CONVPACK_PORTABLE void write(Total total, int start, int y_start, int sharer, int sharers) const {
    if (!is_softmax()) {
      if (sharer == 0) write_result(total, y_start);
      return;
    }
    const bool is_log = reducer == Reducer::kLogSoftmax;
    const float norm = is_log ? logf(total.sum) : 1 / total.sum;
    for (int item = sharer; item < inner.items; item += sharers) {
      const auto position = inner.at<kInnerRank>(item);
      const int column = kWidth * position.coordinates[0], count = columns - column;
      float values[kWidth] = {};
      if (count > 0) x.load(values, start + position.along(x.strides), count);
      CONVPACK_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const float value = values[i] - total.extreme;
        values[i] = i >= count ? 0 : is_log ? value - norm : expf(value) * norm;
      }
      y.store(values, y_start + position.along(y.strides), padded_columns - column);
    }
  }

  static constexpr int kInnerRank = 4;

  Reducer reducer;
  Strided x, y;                 // Their strides are along `inner`.
  AxisWalk inner;               // Its first axis counts the runs of `padded_columns` elements.
  int columns, padded_columns;  // A softmax writes zeros from the one up to the other.
  float elements;
  AxisWalk outer;
  int x_strides[kMaxRank + 1] = {}, y_strides[kMaxRank + 1] = {};  // Along `outer`.

 private:
  // A part of a row may be wholly masked with minus infinity.
  static CONVPACK_PORTABLE float finite(float extreme) {
    return extreme == -INFINITY ? 0 : extreme;
  }
};

}  // namespace convpack
