// Faster kernels for the commonest mappings and resamplings. Each is false if it does not apply.
#pragma once

#include "kernels/device/queue.h"
#include "kernels/families/copy/chain.h"
#include "kernels/problem/resampling.h"

namespace convpack::cuda {

bool launch_byte_table(const Mapping& mapping, const Queue& queue);
bool launch_chain(const Mapping& mapping, const Chain& chain, const Queue& queue);
bool launch_transposition(const Mapping& mapping, const Chain& chain, const Queue& queue);
bool launch_image_resampling(const Resampling& resampling, const Queue& queue);

}  // namespace convpack::cuda
