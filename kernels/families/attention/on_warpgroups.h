// With the copy engine and wgmma. Each is false if the GPU or the problem does not allow that.
#pragma once

#include "kernels/device/queue.h"
#include "kernels/problem/attention.h"

namespace convpack::cuda {

bool launch_on_warpgroups(const Attention& attention, const Queue& queue);
bool launch_on_warpgroups(const Multiplication& multiplication, const Queue& queue);

}  // namespace convpack::cuda
