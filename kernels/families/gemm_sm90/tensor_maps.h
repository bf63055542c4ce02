// Describes a convolution's operands to the copy engine. Every box is one slice wide and lands
// swizzled, as the tensor cores read it. What lies outside a tensor reads as zero.
#pragma once

#include <cuda.h>

#include "kernels/families/resident/layout.h"

namespace convpack::cuda {

// For x, with all that it takes to find a tap.
struct PixelMap {
  PixelMap(const Convolution& conv, int pixels);

  CUtensorMap map{};
  Window window;
  Planes planes;
  Divisor window_rows, window_columns;
  bool has_planes;
  bool is_rows;  // Or else the map is in im2col mode.
};

struct TensorMaps {
  TensorMaps(const WarpgroupTile& tile, const Convolution& conv);

  PixelMap pixels;
  CUtensorMap side{};  // The second input of a Join, its norm's table, or a Gate's factors.
  CUtensorMap filters{}, y{}, residual{};
  bool y_is_rows;  // Or else `y` is in im2col mode, as a second input is.
};

// Their boxes are rectangles of an image.
struct HaloMaps {
  HaloMaps(const WarpgroupHaloTile& tile, const Convolution& conv);

  CUtensorMap x, filters, y, residual{};
};

struct ResidentMaps {
  ResidentMaps(const ResidentLayout& layout, const Convolution& conv);

  CUtensorMap x, filters[kResidentLayers] = {}, y[kShortcutLayer] = {};
  CUtensorMap residual{};  // Or the input of the shortcut that gives it.
  bool x_is_rows, shortcut_is_rows = false;
};

CUtensorMap map_of_rows(const Image& image, DataType type, int rows);

}  // namespace convpack::cuda
