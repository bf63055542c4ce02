// Plain loops. They keep a CPU session alive once the library is registered; they are not fast.
#pragma once

#include "kernels/compute/convolution.h"
#include "kernels/compute/excitation.h"
#include "kernels/compute/magnification.h"
#include "kernels/compute/normalization.h"
#include "kernels/compute/pooling.h"
#include "kernels/compute/requantizing.h"
#include "kernels/compute/shift.h"

namespace convpack::cpu {

void convolve(const Convolution& conv);
void convolve_fused(const Convolution& conv);  // With one of the parts in fusion.h.

// As cuda/gradient/plan.h describes it, in one split.
template <class Sum>
void weight_gradient(const Convolution& conv, Sum* sums);

void excite(const Excitation& excitation);
void normalize(const Normalization& norm);
void pool(const Pooling& pooling);
void requantize(const Requantizing& requantizing);
void shift(const Shifting& shifting);
void magnify(const Magnification& magnification);

}  // namespace convpack::cpu
