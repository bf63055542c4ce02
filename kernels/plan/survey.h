// Times launches in place, for `convpack bench --layers` and `--tune`.
#pragma once

#include "kernels/plan/runner.h"

namespace convpack::plan {

// Runs the plan, and appends a line to the choice's survey file. It holds `subject`, a tab, and as
// JSON the plan, every step's shape, and each launch's time and those of its other kernels.
void survey(const std::string& subject, const Plan& plan, const steps::Shapes& shapes,
            const Pointers& pointers, const cuda::Queue& queue);

}  // namespace convpack::plan
