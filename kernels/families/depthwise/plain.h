#pragma once

#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

void launch_plain(const Convolution& conv, const Queue& queue);

}  // namespace convpack::cuda
