#include <cstdio>
#include <stdexcept>

#include "kernels/families/depthwise/banded.h"
#include "kernels/families/depthwise/plain.h"
#include "kernels/families/depthwise/rolling.h"
#include "kernels/families/depthwise/tiled.h"
#include "kernels/families/gemm_sm80/tiles.h"
#include "kernels/families/grouped/grouped.h"
#include "kernels/families/hidden/hidden.h"
#include "kernels/families/int8/depthwise.h"
#include "kernels/families/int8/streamed.h"
#include "kernels/families/kernels.h"
#include "kernels/families/narrow/narrow.h"
#include "kernels/families/resident/layout.h"
#include "kernels/families/stem/pooled.h"
#include "kernels/families/stem/rolling.h"
#include "kernels/families/stem/stem.h"
#include "kernels/plan/choice/tuning.h"

namespace convpack::cuda {

void run_conv_plan(const ConvPlan& plan, const Convolution& conv, const Queue& queue) {
  if (queue.choice.log_kernels) {
    std::fprintf(stderr, "convpack: %s: %s\n", problem_text(conv, queue).c_str(),
                 plan.name().c_str());
  }
  if (plan.instance >= 0) {
    if (!is_aligned(conv.weights, kVectorBytes)) {
      throw std::invalid_argument("input 'weights' must be aligned to 16 bytes");
    }
    gemm_launcher(plan.instance)(conv, plan.splits, queue);
  } else if (plan.path == ConvPath::kStem) {
    launch_stem(plan, conv, queue);
  } else if (plan.path == ConvPath::kPooledStem) {
    launch_pooled_stem(conv, queue);
  } else if (plan.path == ConvPath::kRollingStem) {
    launch_rolling_stem(conv, queue);
  } else if (plan.path == ConvPath::kPlain) {
    launch_plain(conv, queue);
  } else if (plan.path == ConvPath::kStreamed) {
    launch_streamed(plan, conv, queue);
  } else if (plan.path == ConvPath::kResident) {
    launch_resident(plan, conv, queue);
  } else if (plan.path == ConvPath::kDepthwiseBytes) {
    launch_depthwise_bytes(plan, conv, queue);
  } else if (plan.path == ConvPath::kGrouped) {
    launch_grouped(conv, queue);
  } else if (plan.path == ConvPath::kHidden) {
    launch_hidden(conv, queue);
  } else if (plan.path == ConvPath::kNarrow) {
    launch_narrow(plan, conv, queue);
  } else if (plan.path == ConvPath::kDepthwiseRolling) {
    with_half_type(conv.type, [&](auto element) {
      launch_rolling_depthwise<decltype(element)>(plan, conv, queue);
    });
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
  if (!is_half(conv.type)) return false;
  const ConvPlan plan = choose_conv_plan(conv, queue);
  if (plan.path != ConvPath::kResident || kResidentTiles[plan.tile].has_halo)
    return plan.uses_warpgroups();
  // Without a halo, that kernel gains less than a pass over y would cost.
  Moments moments;
  Convolution asking = conv;
  asking.epilogue.patch_moments = &moments;
  return choose_conv_plan(asking, queue).uses_warpgroups();
}

void run(const Convolution& conv, const Queue& queue) {
  run_conv_plan(choose_conv_plan(conv, queue), conv, queue);
}

}  // namespace convpack::cuda
