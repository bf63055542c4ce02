#pragma once

#include "kernels/device/queue.h"
#include "kernels/problem/pooling.h"

namespace convpack::cuda {

// False if it does not apply.
bool launch_packed_pool(const Pooling& pooling, const Queue& queue);

}  // namespace convpack::cuda
