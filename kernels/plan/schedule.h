#pragma once

#include "kernels/plan/plan.h"

namespace convpack::plan {

// Finds which launches may run side by side, and gives each buffer after the first `edges` a place
// in the scratch memory that nothing else uses meanwhile. If it may overwrite, a result can take
// the place of its residual.
void schedule(Plan& plan, const std::vector<int64_t>& buffer_bytes, int edges, bool may_overlap,
              bool may_overwrite);

// Each launch goes against the latest to touch the largest of its inputs that L2 may still hold a
// part of. For a residual, that is not the launch before it.
void choose_sweeps(Plan& plan, const std::vector<int64_t>& buffer_bytes, int64_t l2_bytes);

}  // namespace convpack::plan
