// The window of a convolution or a pool, in one to three dimensions, before its input is known.
#pragma once

#include <array>
#include <vector>

#include "kernels/problem/extent.h"
#include "kernels/problem/pooling.h"

namespace convpack {

class SlidingWindow {
 public:
  enum Padding { kExplicit, kSameUpper, kSameLower };

  // Its axes are planes, rows and columns. With fewer than three, the first have one tap.
  static constexpr int kAxes = 3;

  SlidingWindow() = default;

  // Each list is as in ONNX's Conv, and has been checked for its length and its range.
  SlidingWindow(const std::vector<int>& sizes, const std::vector<int>& strides,
                const std::vector<int>& dilations, const std::vector<int>& pads, Padding padding);

  // One of these sets the extents.
  void slide();
  void slide_transposed(const std::vector<int>& output_padding);
  void slide_pool(bool ceil_mode);

  int rank() const { return rank_; }
  int taps() const { return axes_[0].size * axes_[1].size * axes_[2].size; }
  bool is_dilated() const {
    return axes_[0].dilation > 1 || axes_[1].dilation > 1 || axes_[2].dilation > 1;
  }
  const WindowAxis& declared(int axis) const { return axes_[axis]; }
  const Extent& extent(int axis) const { return extents_[axis]; }

  // With the padding that it has for an input of that size.
  WindowAxis bound(int axis, int64_t input) const;

 private:
  int rank_ = 0;
  Padding padding_ = kExplicit;
  std::array<WindowAxis, kAxes> axes_;
  std::array<Extent, kAxes> extents_;
};

}  // namespace convpack
