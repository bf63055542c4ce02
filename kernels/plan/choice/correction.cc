#include "kernels/plan/choice/correction.h"

#include <numeric>

#include "kernels/families/gemm_sm80/tiles.h"
#include "kernels/plan/choice/cost.h"

namespace convpack::cuda {
namespace {

struct Correction {
  int key;
  Traits weights;
};

constexpr Correction kCorrections[] = {
#include "kernels/plan/choice/corrections.inc"
};

// The fit knows only these, on sm_90. All candidates for a problem are corrected, or none.
bool is_like_those_fitted(const Convolution& conv, const Device& device) {
  return device.has_wgmma && !conv.is_wide() && !conv.is_mixed() && !conv.has<ShiftMap>() &&
         !conv.has<Planes>() &&
         (conv.groups == 1 || conv.depthwise() || conv.has<DepthwiseBlock>());
}

// From 1 at nothing, through a half at `middle`.
double below(double value, double middle) { return middle / (value + middle); }

double correction_of(const ConvPlan& plan, const Convolution& conv, const Device& device,
                     double modelled) {
  constexpr float kLargest = 0.9;
  const auto* found =
      std::find_if(std::begin(kCorrections), std::end(kCorrections),
                   [&](const auto& own) { return own.key == correction_key(plan, conv); });
  if (found == std::end(kCorrections) || !is_like_those_fitted(conv, device)) return 1;
  const Traits traits = traits_of(plan, conv, device, modelled);
  const float exponent =
      std::inner_product(traits.begin(), traits.end(), found->weights.begin(), 0.f);
  return std::exp(std::clamp(exponent, -kLargest, kLargest));
}

}  // namespace

int correction_key(const ConvPlan& plan, const Convolution& conv) {
  constexpr int kBytes = 100000;
  return plan.tactic() - plan.splits + is_integer(conv.type) * kBytes;
}

Traits traits_of(const ConvPlan& plan, const Convolution& conv, const Device& device,
                 double modelled) {
  const Epilogue& epilogue = conv.epilogue;
  const double memory = memory_microseconds(conv, device), shallow = below(depth_slices(conv), 4);
  const double bytes = size_of(conv.type) * (1.0 * conv.x.pixels() * conv.x.c +
                                             1.0 * epilogue.y.pixels() * epilogue.y.c);
  const int pixel_bytes = conv.x.c * size_of(conv.type);
  const bool has_residual = epilogue.residual_place != Residual::kNone;
  const double activation =
      epilogue.bytes.lookup != nullptr ? 0.5 : epilogue.activation.weight() / 14.0;
  const double traits[] = {1,
                           std::min(memory / modelled, 1.0),
                           below(modelled, 4),
                           below(modelled, 20),
                           shallow,
                           below(depth_slices(conv), 24),
                           1 - below(conv.taps() - 1, 4),
                           1.0 * (conv.window.h.stride * conv.window.w.stride > 1),
                           1.0 * has_residual,
                           has_residual * shallow,
                           activation * shallow,
                           std::log2(plan.splits) / 3,
                           1 - 1.0 * pixel_bytes / round_up(pixel_bytes, kSliceBytes),
                           1.0 * (pixel_bytes % kStepBytes != 0),
                           1.0 * (size_of(conv.type) > 2),
                           1 - below(bytes, device.l2_bytes / 2),
                           below(epilogue.y.c, 64),
                           1.0 * (conv.variation != nullptr),
                           1.0 * conv.pads_with_zero_point(),
                           1 - 1.0 * epilogue.y.c / round_up(epilogue.y.c, 64)};
  static_assert(std::size(traits) == std::tuple_size_v<Traits>);
  Traits result;
  std::copy_n(traits, result.size(), result.begin());
  return result;
}

double estimated_cost(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  const double modelled = modelled_cost(plan, conv, device);
  const bool is_read_again = conv.wants_partial_means && plan.path != ConvPath::kDepthwiseRolling;
  return modelled * correction_of(plan, conv, device, modelled) +
         (is_read_again ? pass_microseconds(conv.epilogue.y, conv.type, device) : 0);
}

}  // namespace convpack::cuda
