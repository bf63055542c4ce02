#pragma once

#include "kernels/direct/calls.h"

namespace convpack::direct {

// An epilogue's table for `result`: a row of alpha and one of the bias. A wide type has doubles,
// and beta too. The bias has `filters` for each of the groups into which the result's channels are
// padded.
const void* table_for(Context& context, DataType type, const Result& result, const Array& bias,
                      int groups, int filters);

}  // namespace convpack::direct
