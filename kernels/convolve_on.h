#pragma once

#include "kernels/cpu/kernels.h"
#include "kernels/cuda/kernels.h"

namespace convpack {

// With no queue, it runs on the CPU.
inline void convolve_on(const cuda::Queue* queue, const Convolution& conv) {
  queue ? cuda::convolve(conv, *queue) : cpu::convolve(conv);
}

}  // namespace convpack
