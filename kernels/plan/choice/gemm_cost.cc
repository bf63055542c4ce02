// A unit tile is 64x64.
#include "generated/registry.h"
#include "kernels/families/gemm_sm90/halo_layout.h"
#include "kernels/families/narrow/narrow.h"
#include "kernels/plan/choice/cost.h"

namespace convpack::cuda {
namespace {

// The constants of the kernels on warps are from floats.
double slowdown_of_bytes(const Convolution& conv) { return size_of(conv.type) == 1 ? 1.17 : 1; }

// Only the widest products hide much of it.
double adjusting_microseconds(const Convolution& conv, const WarpgroupTile& tile, int slices) {
  constexpr double kGateStart = 0.3, kNormStart = 0.4, kPixelNormStart = 0.6;
  constexpr double kGate = 0.05, kNorm = 0.08, kWidest = 0.5;  // For a slice of 64 pixels.
  return (conv.has<Gate>()        ? kGateStart
          : conv.has<PixelNorm>() ? kPixelNormStart
                                  : kNormStart) +
         slices * tile.rows() / 64 * (conv.has<Gate>() ? kGate : kNorm) *
             (tile.filters > 128 ? kWidest : 1);
}

}  // namespace

double warp_gemm_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  constexpr double kLaunch = 1.13;
  constexpr double kBlockSetup = 0.11;
  constexpr double kFinish = 0.43;
  constexpr double kLoadSlice = 0.167;  // Loads, not products, bound this main loop.
  constexpr double kLoadWords = 0.145, kLoadElements = 0.9;  // Extra, for 64 pixels.
  constexpr double kIndexPixels = 0.0254, kAdjustPixels = 0.0664;
  constexpr double kExchangeSums = 1.14;  // Within a cluster.
  constexpr double kSliceLatency = 0.141, kSliceLatencyPerTile = 0.0789, kAdjustLatency = 0.0102;
  constexpr double kResidualLatency = 0.218, kSeekPart = 0.0992;
  constexpr double kBlockLatency = 0.231, kClusterLatency = 1.42;
  // The parts of a shifted cache line belong to different slices of different pixels.
  constexpr double kShiftRefetch = 0.164;
  constexpr double kWide = 1.9;

  const WarpTile& tile = kWarpTiles[plan.tile];
  const int slices = ceil_div(depth_slices(conv), plan.splits);
  const int filter_tiles = ceil_div(conv.group_filters(), tile.filters);
  const int64_t all_blocks = int64_t{ceil_div(conv.epilogue.y.pixels(), tile.pixels)} *
                             filter_tiles * conv.groups * plan.splits;
  const int64_t blocks = ceil_div<int64_t>(all_blocks, device.multiprocessors);
  const int resident =
      std::min(tile.resident_blocks, device.resident_blocks(tile.shared_bytes(slices, device)));
  const int64_t waves = ceil_div<int64_t>(blocks, resident);

  const double area = tile.pixels * tile.filters / (64.0 * 64.0);
  const bool by_element = plan.path == ConvPath::kGather || plan.path == ConvPath::kAnyShift ||
                          plan.path == ConvPath::kAnyVolume;
  const bool adjusts = conv.adjusts_pixels();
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
      split * kClusterLatency + has_residual * kResidualLatency * area +
      (conv.has<Join>()) * kSeekPart * slices;
  const double refetching = 1 + (conv.has<ShiftMap>()) * kShiftRefetch * std::log2(filter_tiles);
  return slowdown_of_bytes(conv) *
         (kLaunch + overlapped((conv.is_wide() ? kWide : 1) * blocks * work + waves * latency,
                               refetching * memory_microseconds(conv, device)));
}

double warpgroup_gemm_microseconds(const ConvPlan& plan, const Convolution& conv,
                                   const Device& device) {
  constexpr double kStart = 0.317, kStartBytes = 0.4;
  constexpr double kMultiply = 0.0301;
  // For 64 rows. The last is extra, for a slice that the channels do not fill.
  constexpr double kLoadPixels = 0.069, kLoadWindows = 0.0544, kLoadShifted = 0.1;
  constexpr double kLoadFilters = 0.062, kLoadPastEnd = 0.0581;
  constexpr double kRoundTrip = 0.344;  // Over the stages, the least that a slice takes.
  constexpr double kTileSetup = 0.979, kTileWork = 0.498;
  // The second is extra, with a residual or a lookup.
  constexpr double kByteTileWork = 0.27, kLongByteTileWork = 0.18, kActivateBytes = 0.03;
  constexpr double kFinishPatch = 0.157, kFinishResidual = 0.145, kFinishBytes = 0.103;
  constexpr double kCluster = 0.195, kExchange = 0.142;
  // A lone team has nothing to overlap the long epilogue of bytes with. Three warpgroups hide all
  // but a lookup.
  constexpr double kBytesAlone = 0.05;
  // A strided shift of an input beyond L2 gets its short pieces from DRAM, and a block has nothing
  // else to do while it waits for those of its first tile.
  constexpr double kColdShift = 0.6;
  constexpr double kTmaShiftRefetch = 0.0245;

  const WarpgroupTile& tile = kWarpgroupTiles[plan.tile];
  const WarpgroupLayout layout(tile, plan.splits, conv, device);
  const int tiles =
      ceil_div(layout.tiles * plan.splits, usable_multiprocessors(plan.splits, device));
  const int together = std::min(tiles, tile.teams * tile.resident_blocks);

  const double area = tile.rows() * tile.filters / (64.0 * 64.0);
  const double pixels = conv.has<ShiftMap>() ? kLoadShifted
                        : conv.taps() > 1    ? kLoadWindows
                                             : kLoadPixels;
  const double past_end = conv.group_channels() % slice_channels(conv.type) != 0
                              ? kLoadPastEnd / layout.slices_per_tap
                              : 0;
  const double load = ((pixels + past_end) * tile.pixels + kLoadFilters * tile.filters) / 64;
  const bool refills =
      layout.slices_per_split * ceil_div(layout.tiles, layout.blocks) > layout.stages;
  const double round_trip =
      refills * kRoundTrip / layout.stages / std::min(tiles, tile.resident_blocks);
  const double products =
      layout.slices_per_split * overlapped(overlapped(kMultiply * area, load), round_trip);
  const bool has_residual = conv.epilogue.residual_place != Residual::kNone;
  const double patches = 1.0 * tile.rows() / (64 * tile.warpgroups) *
                         std::min(tile.filters, conv.group_filters()) / 64;
  const double finish = kTileSetup +
                        patches * (kFinishPatch + has_residual * kFinishResidual +
                                   (size_of(conv.type) == 1) * kFinishBytes) +
                        (plan.splits > 1) * (kCluster + kExchange * area * std::log2(plan.splits));
  const bool has_bytes = size_of(conv.type) == 1;
  const bool is_exposed = tile.warpgroups == 2 || conv.epilogue.bytes.lookup != nullptr;
  const double alone =
      (tile.teams == 1 && has_bytes && is_exposed) * (tile.warpgroups - 1) * kBytesAlone;
  const double work = !has_bytes
                          ? kTileWork
                          : kByteTileWork + conv.epilogue.activation.weight() * kActivateBytes +
                                (has_residual || conv.epilogue.bytes.lookup) * kLongByteTileWork;
  const double compute = (1 + alone) * overlapped(tiles * (products + work * area) + finish,
                                                  ceil_div(tiles, together) * (products + finish));
  const double refetching =
      1 + (conv.has<ShiftMap>()) * kTmaShiftRefetch * std::log2(layout.filter_tiles);
  const bool is_cold = conv.has<ShiftMap>() && conv.x.pixels() > conv.epilogue.y.pixels() &&
                       int64_t{conv.x.pixels()} * conv.x.c * size_of(conv.type) > device.l2_bytes;
  const double adjusting = conv.adjusts_pixels()
                               ? adjusting_microseconds(conv, tile, tiles * layout.slices_per_split)
                               : 0;
  return kStart + has_bytes * kStartBytes + is_cold * kColdShift * area +
         overlapped(compute + adjusting, refetching * memory_microseconds(conv, device));
}

double halo_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  constexpr double kStart = 1.83, kCycle = 0.00055, kTap = 0.034, kTile = 0.56;
  constexpr double kFinishPatch = 0.92, kLoadByte = 1.7e-5;
  constexpr double kByteTile = 0.3, kEdgeBiases = 0.7, kActivateBytes = 0.04;

  const WarpgroupHaloTile& tile = kWarpgroupHaloTiles[plan.tile];
  const HaloLayout layout(tile, conv, device);
  const int tiles = ceil_div(layout.tiles, layout.blocks), products = tile.rows * tile.columns / 64;
  // With few filters, a product waits for its pixels to come from shared memory.
  const double cycles = products * layout.steps * std::max(tile.filters / 2, 16 + tile.filters / 4);
  const double bytes =
      (size_of(conv.type) == 1) * (kByteTile + conv.epilogue.activation.weight() * kActivateBytes *
                                                   products * tile.filters / 64) +
      (conv.epilogue.bytes.edge_biases != nullptr) * kEdgeBiases * products / 4;
  const double multiply = kTile + bytes + conv.taps() * (kCycle * cycles + kTap * layout.slices);
  const double filters = kLoadByte * conv.taps() * layout.slices * tile.filters * kSliceBytes;
  const double load =
      kLoadByte * layout.slices * layout.stage_bytes + filters / (layout.keeps_filters ? tiles : 1);
  const double finish = kFinishPatch * products * tile.filters / 64;
  return overlapped(kStart + tiles * overlapped(multiply, load) + finish,
                    memory_microseconds(conv, device));
}

double narrow_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  constexpr double kStart = 1.35, kLoadFilters = 0.0156;
  // For each warp.
  constexpr double kStep = 0.012, kFinish = 0.0373, kActivate = 0.00651, kResidual = 0.0556,
                   kCopy = 0.007;
  constexpr double kFinishBytes = 0.08, kLookUp = 0.02, kRoundOperands = 0.003;
  // For each tile. A warp alone issues instructions more slowly than a multiprocessor does.
  constexpr double kTileLatency = 0.605, kStepLatency = 0.0544, kAlone = 2.89;

  const NarrowLayout layout(plan, conv, device);
  const Epilogue& epilogue = conv.epilogue;
  const int tiles = ceil_div(layout.tiles, device.multiprocessors);
  const int resident = std::min(tiles, layout.resident_blocks);
  const double finish = kFinish + epilogue.activation.weight() * kActivate +
                        (epilogue.residual_place != Residual::kNone) * kResidual +
                        (size_of(conv.type) == 1) * kFinishBytes +
                        (epilogue.bytes.lookup != nullptr) * kLookUp;
  const int copies = layout.patch_height * ceil_div(layout.patch_width * layout.runs, 32);
  const double step = kStep + (size_of(conv.type) == 4) * kRoundOperands;
  const double work = layout.warps * (layout.steps * step + finish) + copies * kCopy;
  const double latency = kTileLatency + layout.steps * kStepLatency +
                         kAlone * (finish + copies * kCopy / layout.warps);
  return kStart + resident * layout.filter_groups * layout.steps * kLoadFilters +
         overlapped(slowdown_of_bytes(conv) * (tiles * work + ceil_div(tiles, resident) * latency),
                    memory_microseconds(conv, device));
}

}  // namespace convpack::cuda
