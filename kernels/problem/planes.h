#pragma once

#include "kernels/problem/volume.h"
#include "kernels/problem/window.h"

namespace convpack {

// The third axis of a convolution, and the zeros between its inputs. The convolution's x is then
// the first plane of each volume, and its y has plane below plane.
struct Planes {
  // Its rows are all in one plane.
  static Planes one(int output_rows) { return {{}, 1, 0, Divisor(output_rows)}; }

  struct Source {
    int offset;
    bool exists;
  };

  CONVPACK_PORTABLE Voxel origin(const Window& flat, Pixel output) const {
    const auto [plane, row] = output_rows.divide(output.h);
    return {output.n, window.origin(plane), flat.h.origin(row), flat.w.origin(output.w)};
  }

  CONVPACK_PORTABLE Voxel tap(const Window& flat, Voxel origin, int plane, int row,
                              int column) const {
    const Pixel within = flat.tap(origin.pixel(), row, column);
    return {origin.n, origin.d + plane * window.dilation, within.h, within.w};
  }

  // `at` counts the zeros between the inputs too.
  CONVPACK_PORTABLE Source source(const Image& x, Voxel at) const {
    if (upsamples) {
      if ((at.d | at.h | at.w) < 0) return {};
      const auto d = spacing_d.divide(at.d), h = spacing_h.divide(at.h), w = spacing_w.divide(at.w);
      if (d.remainder | h.remainder | w.remainder) return {};
      at = {at.n, d.quotient, h.quotient, w.quotient};
    }
    if (!in_range(at.d, count) || !x.contains(at.h, at.w)) return {};
    return {x.offset(at.pixel()) + at.d * stride, true};
  }

  // Calls `function(tap, source)` for each tap of the window of `output`.
  template <class Function>
  CONVPACK_PORTABLE void for_each_tap(const Image& x, const Window& flat, Pixel output,
                                      const Function& function) const {
    const Voxel first = origin(flat, output);
    for (int plane = 0, index = 0; plane < window.size; ++plane) {
      for (int row = 0; row < flat.h.size; ++row) {
        for (int column = 0; column < flat.w.size; ++column)
          function(index++, source(x, tap(flat, first, plane, row, column)));
      }
    }
  }

  WindowAxis window;
  int count, stride;  // Of x.
  Divisor output_rows;
  bool upsamples = false;
  Divisor spacing_d, spacing_h, spacing_w;
};

}  // namespace convpack
