// Estimates in microseconds, fitted to timings on an H100. In each,
// the busiest multiprocessor does the work of all its blocks, and waits out one block's latency for
// each wave of them.
#pragma once

#include <cmath>

#include "kernels/plan/choice/candidates.h"

namespace convpack::cuda {

// Two things that overlap, though not perfectly.
inline double overlapped(double first, double second) {
  return std::sqrt(std::sqrt(first * first * first * first + second * second * second * second));
}

// Of the kernel that would be chosen.
double least_cost(const Convolution& conv, const Queue& queue);

// What a Gate or a norm adds to a 1x1 layer. Nothing outweighs a kernel that the user prefers.
double cost_of_adjusting_loads(const Convolution& conv, const Queue& queue);

// Of a launch that reads it and writes as much.
double map_microseconds(const Image& image, DataType type, const Device& device);

// Before its correction.
double modelled_cost(const ConvPlan& plan, const Convolution& conv, const Device& device);

// To read it once.
double pass_microseconds(const Image& image, DataType type, const Device& device);

// To move each operand once.
double memory_microseconds(const Convolution& conv, const Device& device);

double warp_gemm_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device);
double warpgroup_gemm_microseconds(const ConvPlan& plan, const Convolution& conv,
                                   const Device& device);
double short_warpgroup_microseconds(const ConvPlan& plan, const Convolution& conv,
                                    const Device& device);
double halo_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device);
double narrow_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device);
double streamed_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device);
double resident_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device);
double byte_strip_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device);
double depthwise_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device);

}  // namespace convpack::cuda
