#include "generated/registry.h"
#include "kernels/families/int8/depthwise.h"
#include "kernels/families/int8/streamed.h"
#include "kernels/plan/choice/cost.h"

namespace convpack::cuda {

double streamed_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  constexpr double kStreamLaunch = 0.861, kLoadFilters = 0.0317;
  constexpr double kLoadStep = 0.0305, kGroup = 0.158, kGroupStep = 0.0708, kGroupResidual = 0.0771;
  constexpr double kWindowStep = 0.07;
  constexpr double kRoundLatency = 0.48, kGroupLatency = 0.351;

  const StreamLayout layout(plan, conv, device);
  const double blocks =
      ceil_div(layout.filter_blocks * layout.pixel_blocks, device.multiprocessors);
  const bool has_residual = conv.epilogue.residual_place != Residual::kNone;
  const double step = streams_windows(conv) ? kWindowStep : kLoadStep + layout.groups * kGroupStep;
  const double tile =
      layout.steps * step + layout.groups * (kGroup + has_residual * kGroupResidual);
  const double work = blocks * (layout.groups * layout.steps * kLoadFilters + layout.rounds * tile);
  const double latency = layout.rounds * (kRoundLatency + layout.groups * kGroupLatency);
  return kStreamLaunch + overlapped(work + latency, memory_microseconds(conv, device));
}

double short_warpgroup_microseconds(const ConvPlan& plan, const Convolution& conv,
                                    const Device& device) {
  constexpr double kStart = 2, kMultiply = 0.19, kFinish = 1.1;  // For 64x64.
  // For 64 pixels. One warpgroup alone cannot hide the first, and the second is the least.
  constexpr double kSplitPixels = 0.08, kLoadNarrowPixels = 0.24;

  const WarpgroupTile& tile = kWarpgroupTiles[plan.tile];
  const WarpgroupLayout layout(tile, 1, conv, device);
  const double area = tile.pixels * tile.filters / (64.0 * 64.0), rows = tile.pixels / 64.0;
  const bool is_narrow = conv.group_channels() * size_of(conv.type) < kStepBytes;
  const double products =
      layout.slices * std::max(kMultiply * area + (tile.warpgroups == 1) * kSplitPixels * rows,
                               is_narrow * kLoadNarrowPixels * rows);
  const double both = products + kFinish * area;
  const double each = tile.teams == 2 ? overlapped(products, kFinish * area) : both;
  return kStart + overlapped(both + (ceil_div(layout.tiles, layout.blocks) - 1) * each,
                             memory_microseconds(conv, device));
}

double byte_strip_microseconds(const ConvPlan& plan, const Convolution& conv,
                               const Device& device) {
  constexpr double kStripLaunch = 0.928, kStripSetup = 0.181, kStripRow = 0.0823;

  const Image& y = conv.epilogue.y;
  const int rows = kByteStripRows[plan.tile], width = byte_strip_width(conv.window.w.stride);
  const double blocks =
      std::ceil(1.0 * y.n * ceil_div(y.h, rows) * ceil_div(y.w, width) *
                (y.c * size_of(conv.type) / 4) / kByteStripThreads / device.multiprocessors);
  return kStripLaunch +
         overlapped(blocks * (kStripSetup + rows * kStripRow), memory_microseconds(conv, device));
}

}  // namespace convpack::cuda
