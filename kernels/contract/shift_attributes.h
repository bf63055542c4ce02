#pragma once

#include "kernels/compute/shift.h"
#include "kernels/contract/image_operator.h"

namespace convpack {

// The attributes that Shift and ShiftConv share.
class ShiftAttributes {
 public:
  void visit(AttributeVisitor& visit);

  // Checks the attributes, and sets the channels, frames and spatial extents of `signature`.
  void check(int spatial_rank, ImageSignature& signature);

  const Window& window() const { return window_; }
  ShiftMap bind(const Image& x) const;

 private:
  int read_runs();

  IntsAttribute shifts_{"shifts"}, strides_{"strides"}, ring_{"ring"};
  IntAttribute frames_{"frames"}, ceil_mode_{"ceil_mode"};
  StringAttribute border_{"border"};

  Window window_;
  ShiftMap map_;
  int directions_ = 0;
};

}  // namespace convpack
