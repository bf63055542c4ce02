// Plain loops. They keep a CPU session alive once the library is registered; they are not fast.
#pragma once

#include "kernels/compute/convolution.h"
#include "kernels/compute/magnification.h"
#include "kernels/compute/normalization.h"
#include "kernels/compute/pooling.h"
#include "kernels/compute/shift.h"

namespace convpack::cpu {

void convolve(const Convolution& conv);
void normalize(const Normalization& norm);
void pool(const Pooling& pooling);
void shift(const Shifting& shifting);
void magnify(const Magnification& magnification);

}  // namespace convpack::cpu
