// A unit tile is 64x64.
#include "generated/registry.h"
#include "kernels/cuda/choice/cost.h"
#include "kernels/cuda/hopper/layout.h"

namespace convpack::cuda {

double warp_gemm_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  constexpr double kLaunch = 0.847;
  constexpr double kBlockSetup = 0.0901;
  constexpr double kFinish = 0.448;
  constexpr double kLoadSlice = 0.208;  // Loads, not products, bound this main loop.
  constexpr double kLoadWords = 0.121, kLoadElements = 0.901;  // Extra, for 64 pixels.
  constexpr double kIndexPixels = 0.0329, kAdjustPixels = 0.0519;
  constexpr double kExchangeSums = 1.24;  // Within a cluster.
  constexpr double kSliceLatency = 0.149, kSliceLatencyPerTile = 0.0937, kAdjustLatency = 0.0102;
  constexpr double kResidualLatency = 0.209, kSeekPart = 0.0726;
  constexpr double kBlockLatency = 0.216, kEpilogueLatency = 0.00148, kClusterLatency = 1.62;
  // The parts of a shifted cache line belong to different slices of different pixels.
  constexpr double kShiftRefetch = 0.131;

  const WarpTile& tile = kWarpTiles[plan.tile];
  const int slices = ceil_div(depth_slices(conv), plan.splits);
  const int filter_tiles = ceil_div(conv.group_filters(), tile.filters);
  const int64_t all_blocks = int64_t{ceil_div(conv.epilogue.y.pixels(), tile.pixels)} *
                             filter_tiles * conv.groups * plan.splits;
  const int64_t blocks = ceil_div<int64_t>(all_blocks, device.multiprocessors);
  const int resident =
      std::min(tile.resident_blocks, device.resident_blocks(tile.shared_bytes(slices)));
  const int64_t waves = ceil_div<int64_t>(blocks, resident);

  const double area = tile.pixels * tile.filters / (64.0 * 64.0);
  const bool by_element = plan.path == ConvPath::kGather || plan.path == ConvPath::kAnyShift;
  const bool adjusts = conv.gate != nullptr || (conv.join != nullptr && conv.join->norm != nullptr);
  const double per_pixels =
      by_element * kLoadElements + (plan.path == ConvPath::kWindowWords) * kLoadWords +
      (plan.path != ConvPath::kPointwise) * kIndexPixels + adjusts * kAdjustPixels;
  const double used = std::min(1.0, 1.0 * conv.depth() * size_of(conv.type) / kSliceBytes);
  const double load =
      kLoadSlice * used * (tile.pixels + tile.filters) / 128 + per_pixels * tile.pixels / 64;
  const bool split = plan.splits > 1,
             has_residual = conv.epilogue.residual_place != Residual::kNone;
  const double work = kBlockSetup + slices * load + (split ? kExchangeSums : kFinish) * area;
  const double latency =
      kBlockLatency +
      slices * (kSliceLatency + kSliceLatencyPerTile * area + adjusts * kAdjustLatency) +
      kEpilogueLatency * area / plan.splits + split * kClusterLatency +
      has_residual * kResidualLatency * area + (conv.join != nullptr) * kSeekPart * slices;
  const double refetching = 1 + (conv.shift != nullptr) * kShiftRefetch * std::log2(filter_tiles);
  return kLaunch + overlapped(blocks * work + waves * latency,
                              refetching * memory_microseconds(conv, device));
}

double warpgroup_gemm_microseconds(const ConvPlan& plan, const Convolution& conv,
                                   const Device& device) {
  constexpr double kStart = 0.0873,
                   kStartAlone = 0.000941;  // The second, if the last kernel must end first.
  constexpr double kMultiply = 0.0228;
  constexpr double kLoadPixels = 0.0668, kLoadWindows = 0.0444, kLoadShifted = 0.102,
                   kLoadFilters = 0.0574;  // 64 rows.
  constexpr double kRoundTrip = 0.00171,
                   kRoundTripByStages = 0.255;  // The least that a slice takes.
  constexpr double kTileSetup = 1.1, kFinishPatch = 0.186, kFinishResidual = 0.13;
  constexpr double kFinishBytes = 0.3;
  constexpr double kTileWork = 0.542;
  constexpr double kCluster = 0.136, kExchange = 0.161;
  constexpr double kTmaRefetch = 0.00232;
  constexpr double kTmaShiftRefetch = 0.00277;

  const WarpgroupTile& tile = kWarpgroupTiles[plan.tile];
  const WarpgroupLayout layout(tile, plan.splits, conv, device);
  // A cluster must fit in one group of multiprocessors, which leaves some over.
  const int usable = plan.splits > 2 ? device.multiprocessors * 7 / 8 : device.multiprocessors;
  const int tiles = ceil_div(layout.tiles * plan.splits, usable);
  const int together = std::min(tiles, tile.teams * tile.resident_blocks);

  const double area = tile.pixels * tile.filters / (64.0 * 64.0);
  const double pixels = conv.shift != nullptr    ? kLoadShifted
                        : conv.window.taps() > 1 ? kLoadWindows
                                                 : kLoadPixels;
  const double load = (pixels * tile.pixels + kLoadFilters * tile.filters) / 64;
  const bool refills =
      layout.slices_per_split * ceil_div(layout.tiles, layout.blocks) > layout.stages;
  const double round_trip = (kRoundTrip + refills * kRoundTripByStages / layout.stages) /
                            std::min(tiles, tile.resident_blocks);
  const double products =
      layout.slices_per_split * overlapped(overlapped(kMultiply * area, load), round_trip);
  const bool has_residual = conv.epilogue.residual_place != Residual::kNone;
  const double patches = 1.0 * tile.pixels / (64 * tile.warpgroups) *
                         std::min(tile.filters, conv.group_filters()) / 64;
  const double finish = kTileSetup +
                        patches * (kFinishPatch + has_residual * kFinishResidual +
                                   (size_of(conv.type) == 1) * kFinishBytes) +
                        (plan.splits > 1) * (kCluster + kExchange * area * std::log2(plan.splits));
  const double compute = overlapped(tiles * (products + kTileWork * area) + finish,
                                    ceil_div(tiles, together) * (products + finish));
  const double refetching =
      1 + (conv.shift != nullptr ? kTmaShiftRefetch : kTmaRefetch) * std::log2(layout.filter_tiles);
  return kStart + (tile.resident_blocks == 1) * kStartAlone +
         overlapped(compute, refetching * memory_microseconds(conv, device));
}

}  // namespace convpack::cuda
