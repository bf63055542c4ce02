#include <cstdio>
#include <stdexcept>

#include "kernels/cuda/bytes/depthwise.h"
#include "kernels/cuda/bytes/streamed.h"
#include "kernels/cuda/choice/survey.h"
#include "kernels/cuda/choice/tuning.h"
#include "kernels/cuda/depthwise/banded.h"
#include "kernels/cuda/depthwise/tiled.h"
#include "kernels/cuda/gemm/tiles.h"
#include "kernels/cuda/grouped.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/plain.h"
#include "kernels/cuda/stem.h"

namespace convpack::cuda {

void run_conv_plan(const ConvPlan& plan, const Convolution& conv, const Queue& queue) {
  if (plan.instance >= 0) {
    if (!is_aligned(conv.weights, kVectorBytes)) {
      throw std::invalid_argument("input 'weights' must be aligned to 16 bytes");
    }
    gemm_launcher(plan.instance)(conv, plan.splits, queue);
  } else if (plan.path == ConvPath::kStem) {
    launch_stem(plan, conv, queue);
  } else if (plan.path == ConvPath::kPlain) {
    launch_plain(conv, queue);
  } else if (plan.path == ConvPath::kStreamed) {
    launch_streamed(plan, conv, queue);
  } else if (plan.path == ConvPath::kDepthwiseBytes) {
    launch_depthwise_bytes(plan, conv, queue);
  } else if (plan.path == ConvPath::kGrouped) {
    launch_grouped(conv, queue);
  } else if (plan.path == ConvPath::kDepthwiseBanded) {
    launch_banded_depthwise(conv, queue);
  } else if (plan.path == ConvPath::kDepthwiseTiled && size_of(conv.type) == 1) {
    launch_tiled_depthwise<uint8_t>(plan, conv, queue);
  } else if (plan.path == ConvPath::kDepthwiseTiled) {
    with_half_type(conv.type, [&](auto element) {
      launch_tiled_depthwise<decltype(element)>(plan, conv, queue);
    });
  } else {
    launch_direct_depthwise(plan, conv, queue);
  }
}

bool emits_moments(const Convolution& conv, const Queue& queue) {
  return is_half(conv.type) && choose_conv_plan(conv, queue).uses_warpgroups();
}

void convolve(const Convolution& conv, const Queue& queue) {
  const ConvPlan plan = choose_conv_plan(conv, queue);
  if (queue.choice.log_kernels) {
    std::fprintf(stderr, "convpack: %s: %s\n", problem_text(conv, queue).c_str(),
                 plan.name().c_str());
  }
  if (auto* records = queue.choice.records) {
    records->push_back({problem_text(conv, queue), plan.name()});
    for (const ConvPlan& other : ranked_candidates(conv, queue))
      records->back().candidates.push_back(other.name());
  }
  run_conv_plan(plan, conv, queue);
}

}  // namespace convpack::cuda
