// Each of these chooses a kernel and launches it on the queue's stream.
#pragma once

#include <vector>

#include "kernels/compute/convolution.h"
#include "kernels/compute/excitation.h"
#include "kernels/compute/magnification.h"
#include "kernels/compute/normalization.h"
#include "kernels/compute/pooling.h"
#include "kernels/compute/requantizing.h"
#include "kernels/compute/shift.h"
#include "kernels/cuda/queue.h"

namespace convpack::cuda {

void convolve(const Convolution& conv, const Queue& queue);
void excite(const Excitation& excitation, const Queue& queue);
void normalize(const Normalization& norm, const Queue& queue);
void pool(const Pooling& pooling, const Queue& queue);
void requantize(const Requantizing& requantizing, const Queue& queue);
void shift(const Shifting& shifting, const Queue& queue);
void magnify(const Magnification& magnification, const Queue& queue);

// Whether `convolve` would fill Epilogue::patch_moments, with a row of y.c for each patch of
// pixels.
bool emits_moments(const Convolution& conv, const Queue& queue);

// The values of KernelChoice::tactic that are worth timing for `convolve`. It launches nothing.
std::vector<int> conv_tactics(const Convolution& conv);

}  // namespace convpack::cuda
