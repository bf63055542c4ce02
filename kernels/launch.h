#pragma once

#include "kernels/device/queue.h"
#include "kernels/problem/problem.h"

namespace convpack {

// With no queue, it computes on the CPU. Otherwise it only queues work that a CUDA graph can
// capture, and never synchronizes.
void launch(const Problem& problem, const cuda::Queue* queue);

}  // namespace convpack
