// The epilogue of a wide or mixed convolution, for one or two adjacent filters of a pixel.
#pragma once

#include "kernels/problem/any_type.h"
#include "kernels/problem/epilogue.h"

namespace convpack {

// For fp64, and for fixed point, whose addend may cancel most of a sum. The table holds doubles,
// and a third row with the residual's factor. There is no activation.
CONVPACK_PORTABLE void finish_in_doubles(const Epilogue& e, DataType type, double sum, Pixel pixel,
                                         int filter) {
  const double* factors = reinterpret_cast<const double*>(e.table) + filter;
  double value = sum * factors[0] + factors[e.y.c];
  if (e.residual_place != Residual::kNone) {
    const Image& residual = e.residual;
    value +=
        factors[2 * e.y.c] *
        load_any<double>(type, residual.data, residual.offset(pixel) + filter * residual.stride_c);
  }
  raise_peak(e.bytes.peak, value);
  store_any<double, 1>(type, e.y.data, e.y.offset(pixel) + filter * e.y.stride_c,
                       {value * e.bytes.y_reciprocal});
}

template <class Sum>
CONVPACK_PORTABLE void finish_plainly(const Epilogue& e, DataType type, const Sum (&sums)[2],
                                      Pixel pixel, int filter, int count) {
  const Requantization& q = e.bytes;
  if (sizeof(Sum) == 8 && q.bias == nullptr) {
    finish_in_doubles(e, type, sums[0], pixel, filter);
    if (count > 1) finish_in_doubles(e, type, sums[1], pixel, filter + 1);
    return;
  }
  float values[2];
  CONVPACK_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int own = filter + (i < count ? i : 0);
    const auto* wide = reinterpret_cast<const int64_t*>(q.bias);
    const float sum =
        bits_of(type) == 16 ? float(sums[i] + wide[own]) : biased(int(sums[i]), q.bias[own]);
    values[i] = sum * e.table[own] + e.table[e.y.c + own];
  }
  q.round_inner(values);
  const auto add_residual = [&] {
    const Image& residual = e.residual;
    const float zero = q.residual_zero - kRounder - q.sign_bit;
    float addends[2];
    load_any(addends, type, residual.data, residual.offset(pixel) + filter * residual.stride_c,
             residual.stride_c, count);
    CONVPACK_UNROLL
    for (int i = 0; i < 2; ++i) values[i] += (addends[i] - zero) * q.residual_scale;
  };
  if (e.residual_place == Residual::kBefore) add_residual();
  e.activate_with_rounded_gate(values);
  if (e.residual_place == Residual::kAfter) add_residual();
  if (!q.writes_floats) {
    const float zero = kRounder - q.y_zero - q.sign_bit;
    for (float& value : values) value = rintf(value * q.y_reciprocal) + zero;
  }
  const DataType result = q.writes_floats ? DataType::kFloat32 : type;
  const int offset = e.y.offset(pixel) + filter * e.y.stride_c;
  if (bits_of(result) == 4) return store_any(result, e.y.data, offset, values);
  store_any<float, 1>(result, e.y.data, offset, {values[0]});
  if (count > 1) store_any<float, 1>(result, e.y.data, offset + e.y.stride_c, {values[1]});
}

}  // namespace convpack
