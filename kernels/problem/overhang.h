// The copy engine pads with zeros, where an integer layer needs its zero point. What a window then
// lacks depends only on how many of its taps hang over each side of the image.
#pragma once

#include "kernels/problem/window.h"

namespace convpack {

// Numbers the pairs of counts, before and after the image, that can occur along one axis.
struct AxisOverhangs {
  explicit AxisOverhangs(const WindowAxis& window)
      : axis(window),
        dilation(window.dilation),
        befores(1 + taps_in(axis.pad_before)),
        afters(1 + taps_in(axis.pad_after)) {}

  CONVPACK_PORTABLE int count() const { return befores * afters; }

  CONVPACK_PORTABLE int at(int output, int size) const {
    const int origin = axis.origin(output);
    return taps_in(-origin) * afters + taps_in(origin + axis.span() - size);
  }

  bool is_outside(int number, int tap) const {
    return tap < number / afters || tap >= axis.size - number % afters;
  }

  WindowAxis axis;
  Divisor dilation;
  int befores, afters;

 private:
  CONVPACK_PORTABLE int taps_in(int margin) const {
    const int taps = dilation.divide((margin > 0 ? margin : 0) + axis.dilation - 1).quotient;
    return taps < axis.size ? taps : axis.size;
  }
};

// Number 0 is a window inside the image.
struct Overhangs {
  explicit Overhangs(const Window& window) : h(window.h), w(window.w) {}

  int64_t count() const { return int64_t{h.befores} * h.afters * w.befores * w.afters; }

  // Of an output that exists.
  CONVPACK_PORTABLE int at(Pixel output, const Image& x) const {
    return h.at(output.h, x.h) * w.count() + w.at(output.w, x.w);
  }

  bool is_outside(int number, int tap) const {
    return h.is_outside(number / w.count(), tap / w.axis.size) ||
           w.is_outside(number % w.count(), tap % w.axis.size);
  }

  AxisOverhangs h, w;
};

}  // namespace convpack
