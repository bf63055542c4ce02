#include "kernels/problem/sliding_window.h"

#include <algorithm>

#include "kernels/problem/attribute.h"

namespace convpack {

SlidingWindow::SlidingWindow(const std::vector<int>& sizes, const std::vector<int>& strides,
                             const std::vector<int>& dilations, const std::vector<int>& pads,
                             Padding padding)
    : rank_(sizes.size()), padding_(padding) {
  int64_t taps = 1;
  for (int i = 0; i < rank_; ++i) {
    require(int64_t{sizes[i]} * dilations[i] <= kMaxAttribute,
            "its sizes and dilations give a window wider than ", kMaxAttribute);
    axes_[kAxes - rank_ + i] = {sizes[i], strides[i], dilations[i], pads[i], pads[rank_ + i]};
    taps *= sizes[i];
  }
  require(taps <= kMaxAttribute, "its window has more than ", kMaxAttribute, " taps");
}

void SlidingWindow::slide() {
  for (int i = 0; i < kAxes; ++i) {
    const WindowAxis& axis = axes_[i];
    const int smallest = padding_ == kExplicit ? axis.span() - axis.pad_before - axis.pad_after : 1;
    extents_[i] = {1, axis.stride - smallest, axis.stride, smallest};
  }
}

void SlidingWindow::slide_transposed(const std::vector<int>& output_padding) {
  constexpr int kMaxPhases = 1 << 12;
  require(padding_ == kExplicit, "its padding must be explicit");
  require(int64_t{axes_[0].stride} * axes_[1].stride * axes_[2].stride <= kMaxPhases,
          "the strides give more than ", kMaxPhases, " phases");
  for (int i = kAxes - rank_; i < kAxes; ++i) {
    const WindowAxis& axis = axes_[i];
    const int offset = axis.span() + output_padding[i - kAxes + rank_] - axis.pad_before -
                       axis.pad_after - axis.stride;
    extents_[i] = {axis.stride, offset, 1, ceil_div(std::max(1 - offset, 1), axis.stride)};
  }
}

void SlidingWindow::slide_pool(bool ceil_mode) {
  slide();
  for (int i = 0; i < kAxes; ++i) {
    const WindowAxis& axis = axes_[i];
    Extent& extent = extents_[i];
    require(std::max(axis.pad_before, axis.pad_after) < axis.span(),
            "a pool's padding must be narrower than its window");
    if (padding_ != kExplicit) continue;
    // Rounding up never adds a window that starts beyond the image.
    if (ceil_mode)
      extent.offset = std::min<int64_t>(extent.offset, axis.pad_before) + axis.stride - 1;
    // ONNX Runtime lets a lone window overhang by less than a stride, and models rely on it.
    extent.smallest_input -= axis.stride - 1;
    extent.minimum = 1;
  }
}

WindowAxis SlidingWindow::bound(int index, int64_t input) const {
  WindowAxis axis = axes_[index];
  if (padding_ == kExplicit) return axis;
  const int total = std::max<int64_t>(0, axis.inputs_for(extents_[index](input)) - input);
  axis.pad_before = (total + (padding_ == kSameLower)) / 2;
  axis.pad_after = total - axis.pad_before;
  return axis;
}

}  // namespace convpack
