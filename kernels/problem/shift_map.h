// Each channel reads its input at an offset of its own, in time and in space.
#pragma once

#include "kernels/problem/image.h"

namespace convpack {

// What a source outside the tensor reads. docs/regions.md defines each.
enum class Border { kZero, kKeep, kWrap, kRing };

struct alignas(4) Direction {
  int8_t t, y, x;
};

// It travels among a kernel's parameters, so a node needs no device memory of its own.
struct ShiftMap {
  static constexpr int kMaxChannels = 4096, kMaxDirections = 256, kMaxOffset = 127;

  // A pixel of the input, with its image's place in its clip.
  struct Place {
    int frame, h, w;
  };

  struct Source {
    Pixel step;
    bool exists;
  };

  CONVPACK_PORTABLE Place place(Pixel pixel) const {
    return {frames.divide(pixel.n).remainder, pixel.h, pixel.w};
  }

  CONVPACK_PORTABLE Direction direction(int channel) const {
    return directions[direction_index[channel]];
  }

  CONVPACK_PORTABLE bool is_inside(const Image& x, Place at, Pixel step) const {
    return in_range(at.frame + step.n, frames.value()) && x.contains(at.h + step.h, at.w + step.w);
  }

  CONVPACK_PORTABLE Source source(const Image& x, Place at, Direction direction) const {
    Pixel step{direction.t, direction.y, direction.x};
    if (border == Border::kWrap) {
      return {{wrapped(at.frame, step.n, frames.value()), wrapped(at.h, step.h, x.h),
               wrapped(at.w, step.w, x.w)},
              true};
    }
    if (border == Border::kRing &&
        (at.h < ring_h || at.h >= x.h - ring_h || at.w < ring_w || at.w >= x.w - ring_w)) {
      step.h = step.w = 0;
    }
    const bool inside = is_inside(x, at, step);
    return border == Border::kKeep && !inside ? Source{{}, true} : Source{step, inside};
  }

  // `Width` channels that share a direction.
  template <class T, int Width>
  CONVPACK_PORTABLE Run<T, Width> read(const Image& x, Pixel pixel, int channel,
                                       T padding = {}) const {
    const Source from = source(x, place(pixel), direction(channel));
    if (kIsByte<T> && !from.exists) return Run<T, Width>::filled(padding);
    return Run<T, Width>::load_or_zero(x.at<const T>(pixel, channel) + x.offset(from.step),
                                       from.exists);
  }

  bool allows_vectors(const Image& x, DataType type) const {
    return x.has_runs_of(kVectorBytes, type) && common_run * size_of(type) % kVectorBytes == 0;
  }

  Border border = Border::kZero;
  int ring_h = 0, ring_w = 0;
  Divisor frames;
  int common_run = 1;                         // The direction changes only at multiples of this.
  Direction directions[kMaxDirections] = {};  // For kWrap, each is shorter than its axis.
  alignas(8) uint8_t direction_index[kMaxChannels] = {};

  // The step that stays on the axis.
  static CONVPACK_PORTABLE int wrapped(int index, int step, int size) {
    return index + step < 0 ? step + size : index + step >= size ? step - size : step;
  }
};

}  // namespace convpack
