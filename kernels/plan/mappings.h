// From views to the problems that take any strides.
#pragma once

#include "kernels/plan/view.h"
#include "kernels/problem/problem.h"

namespace convpack::plan {

// All views have y's count of elements, and y is regular. Empty if their spans end at places that
// no one walk can serve, which never happens with plain ones. Several are for what exceeds 32 bits.
std::vector<Mapping> mappings(const Program& program, const View& y,
                              const std::vector<View>& tensors);

// Both are plain. y is unpadded, or else a softmax's one axis is adjacent in both and padded in y.
// Empty if the reduced axes do not merge into few enough.
std::vector<Reducing> reducings(Reducer reducer, const std::vector<int>& axes, const View& x,
                                const View& y);

// Of one operand.
Program copying(Program::Operand operand = {Program::Operand::kTensor});

}  // namespace convpack::plan
