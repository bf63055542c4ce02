#pragma once

#include "kernels/compute/convolution.h"
#include "kernels/cuda/queue.h"

namespace convpack::cuda {

// Whether the input has so few channels, and the window is so small, that the stem kernel serves.
bool fits_stem(const Convolution& conv, const Device& device);

void launch_stem(const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
