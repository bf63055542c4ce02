#include "kernels/plan/choice/cost.h"

#include "kernels/families/grouped/grouped.h"
#include "kernels/families/int8/streamed.h"
#include "kernels/families/stem/stem.h"

namespace convpack::cuda {
namespace {

constexpr double kBytesPerMultiprocessor = 29200;  // In a microsecond.

// The stem beats a GEMM, unless images are so tiny that they leave its tiles empty, or it can be
// streamed. Small tiles are for a problem that would leave multiprocessors idle.
double stem_rank(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  const Image& y = conv.epilogue.y;
  const int64_t pixels = conv.pool_after() != nullptr
                             ? int64_t{conv.pool_after()->height} * conv.pool_after()->width
                             : y.h * y.w;
  if (pixels < 16 || suits_streams(conv)) return 1e30;
  if (plan.path == ConvPath::kRollingStem) return 0;
  // Each block must first arrange the filters, which takes fewer threads longer.
  const bool is_small =
      pixels * y.n < int64_t{kStemThreads[0]} * device.multiprocessors && conv.window.taps() <= 25;
  return is_small == (plan.tile > 0) ? 0 : 1e-3;
}

double grouped_microseconds(const Convolution& conv, const Device& device) {
  constexpr double kGroupedLaunch = 2.21, kGroupedSetup = 0.0551, kGroupedStep = 0.04,
                   kGroupedLoad = 0.0221;

  const Image& y = conv.epilogue.y;
  const GroupedLayout layout(conv);
  const double blocks =
      std::ceil(1.0 * y.n * ceil_div(y.h, layout.height) * ceil_div(y.w, layout.width) *
                ceil_div(y.c, GroupedLayout::kFilters) / device.multiprocessors);
  const double work =
      kGroupedSetup + layout.steps * kGroupedStep + layout.bytes / 1024 * kGroupedLoad;
  return kGroupedLaunch + overlapped(blocks * work, memory_microseconds(conv, device));
}

}  // namespace

double pass_microseconds(const Image& image, DataType type, const Device& device) {
  return 1.0 * image.pixels() * image.c * size_of(type) /
         (kBytesPerMultiprocessor * device.multiprocessors);
}

double memory_microseconds(const Convolution& conv, const Device& device) {
  const Image &x = conv.x, &y = conv.epilogue.y;
  const int output_passes = 1 + (conv.epilogue.residual_place != Residual::kNone);
  const double pixels_read =
      std::min(1.0 * x.pixels() * conv.planes_or_one().count, 1.0 * y.pixels() * conv.taps());
  const double elements = pixels_read * x.c + 1.0 * output_passes * y.pixels() * y.c;
  return elements * size_of(conv.type) / (kBytesPerMultiprocessor * device.multiprocessors);
}

double least_cost(const Convolution& conv, const Queue& queue) {
  return estimated_cost(choose_conv_plan(conv, queue), conv, queue.device);
}

double cost_of_adjusting_loads(const Convolution& conv, const Queue& queue) {
  Convolution plain = conv;
  plain.variation = nullptr;
  const ConvPlan plan = choose_conv_plan(conv, queue);
  if (!queue.choice.preferred_kernel.empty() && plan.name() == queue.choice.preferred_kernel)
    return -INFINITY;
  return estimated_cost(plan, conv, queue.device) - least_cost(plain, queue);
}

double map_microseconds(const Image& image, DataType type, const Device& device) {
  constexpr double kLaunch = 2, kSlowdownBeyondL2 = 1.3;
  const double bytes = 2.0 * image.pixels() * image.c * size_of(type);
  return kLaunch + 2 * pass_microseconds(image, type, device) *
                       (bytes < device.l2_bytes ? 1 : kSlowdownBeyondL2);
}

double modelled_cost(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  if (plan.uses_warpgroups() && conv.is_wide())
    return short_warpgroup_microseconds(plan, conv, device);
  if (plan.uses_warpgroups()) return warpgroup_gemm_microseconds(plan, conv, device);
  if (plan.path == ConvPath::kHalo) return halo_microseconds(plan, conv, device);
  if (plan.instance >= 0) return warp_gemm_microseconds(plan, conv, device);
  // The first two have no rivals. The pooled stem ties with another stem, and is listed first.
  if (plan.path == ConvPath::kPlain || plan.path == ConvPath::kHidden ||
      plan.path == ConvPath::kPooledStem)
    return 0;
  if (plan.path == ConvPath::kStreamed) return streamed_microseconds(plan, conv, device);
  if (plan.path == ConvPath::kResident) return resident_microseconds(plan, conv, device);
  if (plan.path == ConvPath::kDepthwiseBytes) return byte_strip_microseconds(plan, conv, device);
  if (plan.path == ConvPath::kStem || plan.path == ConvPath::kRollingStem)
    return stem_rank(plan, conv, device);
  if (plan.path == ConvPath::kNarrow) return narrow_microseconds(plan, conv, device);
  if (plan.path == ConvPath::kGrouped) return grouped_microseconds(conv, device);
  return depthwise_microseconds(plan, conv, device);
}

}  // namespace convpack::cuda
