#pragma once

#include "kernels/cuda/choice/plan.h"

namespace convpack::cuda {

void launch_plain(const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
