#pragma once

#include "kernels/problem/image.h"

namespace convpack::reference {

// Calls `output(pixel, channel)` for every `width`th channel of every pixel of `y`.
template <class Output>
void for_each_output(const Image& y, const Output& output, int width = 1) {
  const PixelIndexer indexer(y.h, y.w);
  for (int index = 0; index < y.pixels(); ++index) {
    const Pixel pixel = indexer(index);
    for (int channel = 0; channel < y.c; channel += width) output(pixel, channel);
  }
}

}  // namespace convpack::reference
