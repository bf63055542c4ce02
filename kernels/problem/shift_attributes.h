#pragma once

#include "kernels/problem/attribute.h"
#include "kernels/problem/extent.h"
#include "kernels/problem/shift_map.h"
#include "kernels/problem/window.h"

namespace convpack {

// A shift as steps, released operators and direct calls all state it.
class ShiftAttributes {
 public:
  void visit(AttributeVisitor& visit);
  void check();

  int channels() const { return channels_; }
  int frames() const { return map_.frames.value(); }
  const Window& window() const { return window_; }
  Extent extent(const WindowAxis& axis) const;
  const ShiftMap& map() const { return map_; }

  // Offsets that wrap around depend on the images' size.
  ShiftMap bind(const Image& x) const;

 private:
  int read_runs();

  IntsAttribute shifts_{"shifts"}, strides_{"strides"}, ring_{"ring"};
  IntAttribute frames_{"frames"}, ceil_mode_{"ceil_mode"};
  StringAttribute border_{"border"};

  Window window_;
  ShiftMap map_;
  int channels_ = 0, directions_ = 0;
};

}  // namespace convpack
