// From a direct call to the Convolution that the kernels take.
#pragma once

#include "kernels/direct/arrange.h"
#include "kernels/direct/calls.h"

namespace convpack::direct {

// With the padding after it that gives so many outputs, which is how the copy engine counts them.
inline SpacedAxis fitted(SpacedAxis axis, int inputs, int outputs) {
  const int64_t spaced = int64_t{inputs - 1} * axis.spacing + 1;
  axis.pad_after = std::max<int64_t>(0, axis.inputs_for(outputs) - axis.pad_before - spaced);
  return axis;
}

inline bool is_flat(const VolumeWindow& window, const Array& x, const Array& y) {
  return x.d == 1 && y.d == 1 && window.d.size == 1 && window.d.pad_before == 0 &&
         window.h.spacing == 1 && window.w.spacing == 1;
}

// The narrowest channels that the kernels take. A first layer in 16 bits has kernels for four.
inline int padded_channels(const Layer& layer, const Array& x, const Array& y, int channels) {
  const bool is_first = x.c <= 4 && layer.groups == 1 && is_half(x.type) &&
                        layer.shift == nullptr && is_flat(layer.window, x, y);
  return is_first ? 4 : round_up(channels, kRunChannels);
}

// Both arrays are channels-last. It lacks the weights, and all of the epilogue but y.
class Described {
 public:
  Described(const Layer& layer, const Array& x, const Array& y) : conv{x.type, x} {
    const auto& [d, h, w] = layer.window;
    conv.window = {fitted(h, x.h, y.h), fitted(w, x.w, y.w)};
    conv.groups = layer.groups;
    conv.epilogue.y = *y.stacked();
    const Planes planes{fitted(d, x.d, y.d),
                        x.d,
                        x.stride_d,
                        Divisor(y.h),
                        d.spacing > 1 || h.spacing > 1 || w.spacing > 1,
                        Divisor(d.spacing),
                        Divisor(h.spacing),
                        Divisor(w.spacing)};
    if (layer.shift != nullptr) conv.variation = layer.shift;
    if (!is_flat(layer.window, x, y)) conv.variation = &planes_.emplace(planes);
    indexable(int64_t{y.c} *
              (int64_t{d.size} * h.size * w.size * conv.group_channels() + kRunChannels));
    conv.filter_stride = conv.padded_depth();
  }

  Described(const Described&) = delete;

  Convolution conv;

 private:
  std::optional<Variation> planes_;
};

}  // namespace convpack::direct
