// Times nodes in place, for `convpack bench --layers` and `--tune`. Unlike all other work on a
// queue, this waits for the GPU.
#pragma once

#include <functional>

#include "kernels/cuda/choice/plan.h"

namespace convpack::cuda {

// What one launch of a convolution chose from.
struct ChoiceRecord {
  std::string problem, kernel;
  std::vector<std::string> candidates;  // From the lowest estimate up.
};

// Of one call of `launch`, which gets the call's number. In a CUDA graph, so that the host's time
// does not count.
float microseconds_per_launch(CUstream_st* stream, const std::function<void(int)>& launch);

// Appends a line to the choice's survey file, with tabs between its fields: `subject` and the
// nanoseconds of `run`; if that is one convolution, its problem and its kernel; and each candidate
// and its time.
void survey(const std::string& subject, const Queue& queue,
            const std::function<void(const Queue&)>& run);

}  // namespace convpack::cuda
