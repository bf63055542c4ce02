// How the blocks of a norm divide its images.
#pragma once

#include "kernels/device/queue.h"
#include "kernels/problem/standardization.h"

namespace convpack::cuda {

struct NormParts {
  static constexpr int kThreads = 256, kMostRuns = 16, kInFlight = 4;

  explicit NormParts(const Image& x)
      : strips(ceil_div(x.c / Standardization::kWidth, kMostRuns)),
        runs(ceil_div(x.c / Standardization::kWidth, strips)),
        pixels(kThreads / runs) {}

  // Long parts leave fewer moments to combine, and short ones fill the GPU.
  int part_pixels(const Image& x, const Device& device) const {
    const int pass = pixels * kInFlight;
    const int64_t passes = int64_t{x.n} * strips * ceil_div(x.w, pass);
    return pass * std::clamp<int64_t>(passes / (8 * device.multiprocessors), 1, 8);
  }

  int strips;        // Of the channels.
  int runs, pixels;  // That a block's threads take at once.
};

}  // namespace convpack::cuda
