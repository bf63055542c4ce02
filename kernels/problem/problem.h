// The one descriptor through which regions, released operators and direct calls reach the kernels.
#pragma once

#include <variant>

#include "kernels/problem/attention.h"
#include "kernels/problem/convolution.h"
#include "kernels/problem/excitation.h"
#include "kernels/problem/mapping.h"
#include "kernels/problem/normalization.h"
#include "kernels/problem/pooling.h"
#include "kernels/problem/reducing.h"
#include "kernels/problem/requantizing.h"
#include "kernels/problem/resampling.h"
#include "kernels/problem/shift.h"
#include "kernels/problem/standardization.h"

namespace convpack {

using Problem =
    std::variant<Convolution, Excitation, Mapping, Normalization, Pooling, Reducing, Requantizing,
                 Resampling, Shifting, Standardization, Multiplication, Attention>;

}  // namespace convpack
