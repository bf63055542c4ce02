// A tensor of any type and any strides, for the kernels that are compiled once for all of them.
#pragma once

#include <cmath>

#include "kernels/problem/image.h"

namespace convpack {

constexpr int kMaxRank = 8;

// How values are stored. An integer q stands for (q - zero) * scale, and may have a narrower range
// than its type: four bits take a byte, and a truth value is a byte from 0 to 1.
struct Format {
  static Format of(DataType type) {
    return is_integer(type) ? Format{type, 1, 0, lowest_of(type), highest_of(type)} : Format{type};
  }

  bool operator==(const Format& other) const {
    return type == other.type && scale == other.scale && zero == other.zero &&
           lowest == other.lowest && highest == other.highest;
  }
  bool operator!=(const Format& other) const { return !(*this == other); }

  bool is_truth() const { return is_integer(type) && highest - lowest == 1; }
  bool fills_type() const { return !is_integer(type) || highest - lowest >= 255; }

  DataType type = DataType::kFloat32;
  float scale = 1;
  int zero = 0, lowest = 0, highest = 0;
};

// Kernels take `Width` elements along one axis at a time, which lie `step` apart.
struct Strided {
  // `count` of them exist. With `has_runs`, all are read regardless.
  template <int Width>
  CONVPACK_PORTABLE void load(float (&values)[Width], int offset, int count) const {
    const DataType type = format.type;
    if (type == DataType::kFloat16) return load_as<__half>(values, offset, count);
    if (type == DataType::kFloat32) return load_as<float>(values, offset, count);
    if (type == DataType::kBFloat16) return load_as<__nv_bfloat16>(values, offset, count);
    if (type == DataType::kUInt8) load_as<uint8_t>(values, offset, count);
    if (type == DataType::kInt8) load_as<int8_t>(values, offset, count);
    if (type == DataType::kUInt16) load_as<uint16_t>(values, offset, count);
    if (type == DataType::kInt16) load_as<int16_t>(values, offset, count);
    const float zero = format.zero;
    CONVPACK_UNROLL
    for (float& value : values) value = (value - zero) * format.scale;
  }

  template <int Width>
  CONVPACK_PORTABLE void store(float (&values)[Width], int offset, int count) const {
    const DataType type = format.type;
    if (type == DataType::kFloat16) return store_as<__half>(values, offset, count);
    if (type == DataType::kFloat32) return store_as<float>(values, offset, count);
    if (type == DataType::kBFloat16) return store_as<__nv_bfloat16>(values, offset, count);
    const float zero = format.zero, lowest = format.lowest, highest = format.highest;
    int steps[Width];
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) {
      // A zero would take the division's slow path.
      const float quotient = (values[i] == 0 ? format.scale : values[i]) / format.scale;
      const float step = values[i] == 0 ? 0 : highest - lowest == 1 ? 1 : rintf(quotient);
      steps[i] = int(fminf(fmaxf(step + zero, lowest), highest));
    }
    size_of(type) == 1 ? store_as<uint8_t>(steps, offset, count)
                       : store_as<uint16_t>(steps, offset, count);
  }

  template <class T, int Width>
  CONVPACK_PORTABLE void load_as(float (&values)[Width], int offset, int count) const {
    const T* source = static_cast<const T*>(data) + offset;
    if (has_runs) {
      const auto run = Run<T, Width>::load(source);
      CONVPACK_UNROLL
      for (int i = 0; i < Width; ++i) values[i] = run[i];
    } else {
      CONVPACK_UNROLL
      for (int i = 0; i < Width; ++i) values[i] = float(source[i < count ? i * step : 0]);
    }
  }

  template <class T, class Value, int Width>
  CONVPACK_PORTABLE void store_as(const Value (&values)[Width], int offset, int count) const {
    T* target = static_cast<T*>(data) + offset;
    Run<T, Width> run;
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) run.element[i] = static_cast<T>(values[i]);
    if (has_runs) return run.store(target);
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) {
      if (i < count) target[i * step] = run.element[i];
    }
  }

  // Sets `has_runs`. `length` elements along the axis may be touched, padding included.
  void find_runs(int width, int length, int rank) {
    has_runs = step == 1 && length % width == 0 && is_aligned(data, width * size_of(format.type));
    for (int axis = 0; axis < rank; ++axis) has_runs = has_runs && strides[axis] % width == 0;
  }

  void* data = nullptr;
  Format format;
  int step = 0;
  int strides[kMaxRank + 1] = {};  // Along the axes of an AxisWalk.
  bool has_runs = false;
};

// Turns an item's number into coordinates. The first axis runs fastest.
struct AxisWalk {
  void append(int size) { sizes[rank++] = Divisor(size), items *= size; }

  template <int Rank>
  struct Position {
    CONVPACK_PORTABLE int along(const int (&strides)[kMaxRank + 1]) const {
      int offset = 0;
      CONVPACK_UNROLL
      for (int axis = 0; axis < Rank; ++axis) offset += coordinates[axis] * strides[axis];
      return offset;
    }

    int coordinates[Rank];
  };

  // `Rank` is at least `rank`.
  template <int Rank = kMaxRank + 1>
  CONVPACK_PORTABLE Position<Rank> at(int item) const {
    Position<Rank> position;
    CONVPACK_UNROLL
    for (int axis = 0; axis + 1 < Rank; ++axis) {
      const auto [rest, coordinate] = sizes[axis].divide(item);
      position.coordinates[axis] = coordinate, item = rest;
    }
    position.coordinates[Rank - 1] = item;
    return position;
  }

  int rank = 0, items = 1;
  Divisor sizes[kMaxRank + 1];
};

}  // namespace convpack
