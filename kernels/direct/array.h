#pragma once

#include "kernels/problem/any_type.h"
#include "kernels/problem/volume.h"
#include "kernels/problem/window.h"

namespace convpack::direct {

// An array that was not given has no data.
struct Array : Volume {
  template <class Value>
  CONVPACK_PORTABLE Value read(Voxel voxel, int channel) const {
    return load_any<Value>(type, data, offset_of(voxel, channel));
  }

  int64_t elements() const { return int64_t{voxels()} * c; }

  DataType type;
};

// y = (alpha * sum + beta * addend) / scale. Both factors include their operands' scales.
struct Result {
  template <class Real, int Width>
  CONVPACK_PORTABLE void store(Voxel voxel, int channel, const Real (&sums)[Width]) const {
    Real values[Width];
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) values[i] = Real(alpha) * sums[i];
    if (beta != 0) {
      Real addends[Width];
      load_any(addends, addend.type, addend.data, addend.offset_of(voxel, channel),
               addend.stride_c);
      CONVPACK_UNROLL
      for (int i = 0; i < Width; ++i) values[i] += Real(beta) * addends[i];
    }
    if (is_integer(y.type)) {
      CONVPACK_UNROLL
      for (int i = 0; i < Width; ++i) raise_peak(peak, values[i]), values[i] /= Real(scale);
    }
    store_any(y.type, y.data, y.offset_of(voxel, channel), values);
  }

  template <class Real>
  CONVPACK_PORTABLE void store_one(Voxel voxel, int channel, Real sum) const {
    store<Real, 1>(voxel, channel, {sum});
  }

  Array y, addend{};
  float* peak = nullptr;
  double alpha = 1, beta = 0, scale = 1;
};

// One axis of a window. The input has `spacing - 1` zeros between its elements.
struct SpacedAxis : WindowAxis {
  int spacing = 1;
};

struct VolumeWindow {
  SpacedAxis d, h, w;
};

}  // namespace convpack::direct
