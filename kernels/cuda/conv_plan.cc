#include "kernels/cuda/conv_plan.h"

#include "kernels/cuda/depthwise.h"
#include "kernels/cuda/gemm/shift_runs.h"
#include "kernels/cuda/gemm/tiles.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/stem.h"

namespace convpack::cuda {
namespace {

bool is_pointwise(const Window& window) {
  return window.taps() == 1 &&
         (window.h.pad_before | window.h.pad_after | window.w.pad_before | window.w.pad_after) == 0;
}

// The widest loads that the problem allows. Narrower ones are never faster.
ConvPath gemm_path(const Convolution& conv, bool strict_fp32) {
  if (conv.shift != nullptr) {
    return !strict_fp32 && ShiftRuns::of(conv) ? ConvPath::kShift : ConvPath::kAnyShift;
  }
  const auto allows = [&](int bytes) {
    return conv.x.has_runs_of(bytes, conv.type) &&
           conv.group_channels() * size_of(conv.type) % bytes == 0;
  };
  if (allows(kVectorBytes)) {
    return is_pointwise(conv.window) && !strict_fp32 ? ConvPath::kPointwise : ConvPath::kWindow;
  }
  return allows(4) && !strict_fp32 ? ConvPath::kWindowWords : ConvPath::kGather;
}

std::vector<ConvPlan> depthwise_candidates(const Convolution& conv) {
  std::vector<ConvPlan> plans = {{ConvPath::kDepthwiseAny}};
  if (has_depthwise_vectors(conv) && has_unrolled_window(conv.window)) {
    plans.push_back({ConvPath::kDepthwisePixel});
    if (allows_strips(conv.window)) plans.push_back({ConvPath::kDepthwiseStrip});
  }
  return plans;
}

}  // namespace

std::string ConvPlan::name() const {
  const auto gemm = [&](const std::string& loader) {
    const GemmTile& shape = kGemmTiles[tile];
    return loader + "_" + std::to_string(shape.pixels) + "x" + std::to_string(shape.filters) +
           (splits > 1 ? "_split" + std::to_string(splits) : "");
  };
  switch (path) {
    case ConvPath::kPointwise:
      return gemm("pointwise");
    case ConvPath::kWindow:
      return gemm("window");
    case ConvPath::kWindowWords:
      return gemm("words");
    case ConvPath::kGather:
      return gemm("gather");
    case ConvPath::kShift:
      return gemm("shift");
    case ConvPath::kAnyShift:
      return gemm("anyshift");
    case ConvPath::kStem:
      return "stem";
    case ConvPath::kDepthwiseStrip:
      return "depthwise_strip";
    case ConvPath::kDepthwisePixel:
      return "depthwise_pixel";
    case ConvPath::kDepthwiseAny:
      return "depthwise_any";
  }
  return "";
}

std::vector<ConvPlan> conv_candidates(const Convolution& conv, const Queue& queue) {
  if (conv.depthwise()) return depthwise_candidates(conv);

  std::vector<ConvPlan> plans;
  const bool strict_fp32 = is_strict_fp32(conv, queue);
  if (!strict_fp32 && fits_stem(conv, queue.device)) plans.push_back({ConvPath::kStem});
  const ConvPath path = gemm_path(conv, strict_fp32);
  const int most_splits =
      queue.device.is_hopper_or_later() ? std::min(kMaxSplits, depth_slices(conv)) : 1;
  for (int tile = 0; tile < kGemmTileCount; ++tile) {
    if (!has_gemm_instance(path, tile, strict_fp32)) continue;
    for (int splits = 1; splits <= most_splits; splits *= 2) plans.push_back({path, tile, splits});
  }
  return plans;
}

ConvPlan choose_conv_plan(const Convolution& conv, const Queue& queue) {
  const std::vector<ConvPlan> plans = conv_candidates(conv, queue);
  const std::string& preferred = queue.choice.preferred_kernel;
  ConvPlan best = plans.front();
  double best_time = INFINITY;
  for (const ConvPlan& plan : plans) {
    if (plan.tactic() == queue.choice.tactic) return plan;
    if (!preferred.empty() && plan.name() == preferred) return plan;
    const double time = estimated_cost(plan, conv, queue.device);
    if (time < best_time) best = plan, best_time = time;
  }
  return best;
}

std::vector<int> conv_tactics(const Convolution& conv) {
  // An engine may be built for a GPU that is not there, so this ranks them for a large one. Timing
  // more than the first few would slow a build down and gain nothing.
  constexpr size_t kMostTactics = 6;
  const Device large{0, 90, 132, 99 << 10, 228 << 10};
  const KernelChoice none;
  std::vector<ConvPlan> plans = conv_candidates(conv, {large, nullptr, /*allow_tf32=*/true, none});
  std::stable_sort(plans.begin(), plans.end(), [&](const ConvPlan& a, const ConvPlan& b) {
    return estimated_cost(a, conv, large) < estimated_cost(b, conv, large);
  });
  std::vector<int> tactics;
  for (size_t i = 0; i < std::min(plans.size(), kMostTactics); ++i)
    tactics.push_back(plans[i].tactic());
  return tactics;
}

}  // namespace convpack::cuda
