#pragma once

#include "kernels/device/queue.h"
#include "kernels/problem/reducing.h"

namespace convpack::cuda {

// False if it does not apply.
bool launch_short_softmax(const Reducing& reducing, const Queue& queue);

}  // namespace convpack::cuda
