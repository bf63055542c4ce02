// Each of these chooses a kernel and launches it on the queue's stream.
#pragma once

#include <vector>

#include "kernels/device/queue.h"
#include "kernels/problem/problem.h"

namespace convpack::cuda {

void run(const Convolution&, const Queue& queue);
void run(const Excitation&, const Queue& queue);
void run(const Mapping&, const Queue& queue);
void run(const Normalization&, const Queue& queue);
void run(const Pooling&, const Queue& queue);
void run(const Reducing&, const Queue& queue);
void run(const Requantizing&, const Queue& queue);
void run(const Resampling&, const Queue& queue);
void run(const Shifting&, const Queue& queue);
void run(const Standardization&, const Queue& queue);
void run(const Multiplication&, const Queue& queue);
void run(const Attention&, const Queue& queue);

// Whether `run` would fill Epilogue::patch_moments, with a row of y.c for each patch of
// pixels.
bool emits_moments(const Convolution& conv, const Queue& queue);

// The values of KernelChoice::tactic that are worth timing for `conv`. It launches nothing.
std::vector<int> conv_tactics(const Convolution& conv);

}  // namespace convpack::cuda
