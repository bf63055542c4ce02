// Elements of a type that is known only at run time, for work that is too rare or too small to be
// compiled for each. Of two 4-bit elements, the first has the low bits.
#pragma once

#include <cmath>

#include "kernels/problem/image.h"

namespace convpack {

// `count` of them exist, and the rest are zeros.
template <class Value, int Width>
CONVPACK_PORTABLE void load_any(Value (&values)[Width], DataType type, const void* data, int offset,
                                int stride, int count = Width) {
  const auto load = [&](auto read) {
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) values[i] = i < count ? Value(read(offset + i * stride)) : 0;
  };
  const auto load_as = [&](auto element) {
    load([&](int at) {
      const auto value = static_cast<const decltype(element)*>(data)[at];
      if constexpr (std::is_class_v<decltype(element)>)
        return float(value);
      else
        return value;
    });
  };
  if (type == DataType::kFloat32) return load_as(float{});
  if (type == DataType::kUInt8) return load_as(uint8_t{});
  if (type == DataType::kInt8) return load_as(int8_t{});
  if (type == DataType::kInt16) return load_as(int16_t{});
  if (type == DataType::kUInt16) return load_as(uint16_t{});
  if (type == DataType::kFloat16) return load_as(__half{});
  if (type == DataType::kBFloat16) return load_as(__nv_bfloat16{});
  if (type == DataType::kFloat64) return load_as(double{});
  const int sign = type == DataType::kInt4 ? 8 : 0;
  load([&](int at) {
    return ((static_cast<const uint8_t*>(data)[at >> 1] >> (at & 1) * 4 & 15) ^ sign) - sign;
  });
}

template <class Value>
CONVPACK_PORTABLE Value load_any(DataType type, const void* data, int offset) {
  Value value[1];
  load_any(value, type, data, offset, 0);
  return value[0];
}

// One aligned run. Integers are rounded half to even and saturated, and four bits come in pairs.
template <class Real, int Width>
CONVPACK_PORTABLE void store_any(DataType type, void* data, int offset,
                                 const Real (&values)[Width]) {
  const auto store = [&](auto element, const auto& source) {
    using T = decltype(element);
    Run<T, Width> run;
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) run.element[i] = static_cast<T>(source[i]);
    run.store(static_cast<T*>(data) + offset);
  };
  if (type == DataType::kFloat16) return store(__half{}, values);
  if (type == DataType::kFloat32) return store(float{}, values);
  if (type == DataType::kBFloat16) return store(__nv_bfloat16{}, values);
  if (type == DataType::kFloat64) return store(double{}, values);
  int steps[Width];
  CONVPACK_UNROLL
  for (int i = 0; i < Width; ++i)
    steps[i] = int(rint(fmin(fmax(values[i], Real(lowest_of(type))), Real(highest_of(type)))));
  if (bits_of(type) == 8) return store(uint8_t{}, steps);
  if (bits_of(type) == 16) return store(uint16_t{}, steps);
  CONVPACK_UNROLL
  for (int i = 0; i + 1 < Width; i += 2)
    static_cast<uint8_t*>(data)[(offset + i) / 2] = (steps[i] & 15) | (steps[i + 1] & 15) << 4;
}

CONVPACK_PORTABLE void raise_peak(float* peak, float value) {
  value = fabsf(value);
  if (peak == nullptr || !(value > *static_cast<volatile float*>(peak))) return;
#ifdef __CUDA_ARCH__
  atomicMax(reinterpret_cast<int*>(peak), __float_as_int(value));
#else
  *peak = value;
#endif
}

}  // namespace convpack
