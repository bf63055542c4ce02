#include "kernels/families/gradient/plan.h"

#include <cstdio>
#include <stdexcept>

#include "generated/registry.h"
#include "kernels/families/gemm_sm90/layout.h"
#include "kernels/plan/choice/cost.h"
#include "kernels/plan/choice/tuning.h"

namespace convpack::cuda {
namespace {

// What the estimate needs to know of either family's tile.
struct Shape {
  const char* name;
  int columns, filters, pixels, resident_blocks;
  int column_tiles;
  double step_microseconds;
};

Shape shape_of(const GemmInstance& instance, const Convolution& conv) {
  // For 64 pixels: of a product of 64 by 64, and of loading 64 columns or filters.
  constexpr double kMultiply = 0.085, kLoad = 0.075, kWarpMultiply = 0.3, kWarpLoad = 0.3;
  constexpr double kStep = 0.27;  // The least that the copy engine takes for a stage.
  if (instance.path == ConvPath::kTma) {
    const WarpgroupGradientTile& tile = kWarpgroupGradientTiles[instance.tile];
    const int columns = conv.taps() * round_up(conv.group_channels(), 64);
    const int loaded = std::min(tile.columns, columns) +
                       std::min(tile.filters, round_up(conv.group_filters(), 64));
    return {tile.name,
            tile.columns,
            tile.filters,
            tile.kPixels,
            1,
            ceil_div(columns, tile.columns),
            std::max(kStep, overlapped(kMultiply * tile.columns * tile.filters / 4096,
                                       kLoad * loaded / 64))};
  }
  const WarpGradientTile& tile = kWarpGradientTiles[instance.tile];
  const double work = kWarpMultiply * tile.columns * tile.filters / 4096 +
                      kWarpLoad * (tile.columns + tile.filters) / 64;
  return {tile.name,
          tile.columns,
          tile.filters,
          tile.pixels,
          tile.resident_blocks,
          ceil_div(conv.depth(), tile.columns),
          work * tile.pixels / 64};
}

// The best count of splits for a shape, and the estimate for it.
std::pair<int, double> best_splits(const Shape& shape, const Convolution& conv,
                                   const Device& device) {
  constexpr double kBlock = 1.5, kStoreTile = 0.6, kSumBytes = 1.6e6;
  const int steps = ceil_div(conv.epilogue.y.pixels(), shape.pixels);
  const int64_t tiles =
      int64_t{shape.column_tiles} * ceil_div(conv.group_filters(), shape.filters) * conv.groups;
  const int room = shape.resident_blocks * device.multiprocessors;
  std::pair<int, double> best{1, INFINITY};
  for (int blocks : {0, room / 2, room, 2 * room, 3 * room}) {
    const int steps_each = ceil_div<int>(steps, std::clamp<int64_t>(blocks / tiles, 1, steps));
    const int splits = ceil_div(steps, steps_each);
    const double each =
        steps_each * shape.step_microseconds + kStoreTile * shape.columns * shape.filters / 4096;
    const double time = ceil_div<int64_t>(tiles * splits, room) * (each + kBlock);
    const double cost = overlapped(time, memory_microseconds(conv, device)) +
                        4.0 * splits * conv.epilogue.y.c * conv.depth() / kSumBytes;
    if (cost < best.second) best = {splits, cost};
  }
  return best;
}

}  // namespace

ConvPlan choose_gradient_plan(const Convolution& conv, const Queue& queue) {
  const Arithmetic arithmetic = arithmetic_of(conv, queue);
  const ConvPath on_warps = conv.x.c == 4 ? ConvPath::kWindowPairs : warp_path(conv, queue);
  const bool allows_warpgroups =
      queue.device.has_wgmma && !conv.has<ShiftMap>() && suits_window_map(conv);
  ConvPlan best{};
  double least = INFINITY;
  std::string best_name;
  for (int index = 0; index < int(std::size(kGradientInstances)); ++index) {
    const auto [kind, path, tile] = kGradientInstances[index];
    if (kind != arithmetic || (path != on_warps && !(path == ConvPath::kTma && allows_warpgroups)))
      continue;
    const Shape shape = shape_of(kGradientInstances[index], conv);
    auto [splits, cost] = best_splits(shape, conv, queue.device);
    std::string name = std::string("gradient_") + name_of(path) + "_" + shape.name;
    if (name == queue.choice.preferred_kernel) cost = 0;
    if (cost < least) least = cost, best = {path, tile, splits, index}, best_name = name;
  }
  if (best.instance < 0) throw std::logic_error("no kernel computes this weight gradient");
  if (queue.choice.log_kernels) {
    std::fprintf(stderr, "convpack: %s splits=%d: %s\n", problem_text(conv, queue).c_str(),
                 best.splits, best_name.c_str());
  }
  return best;
}

}  // namespace convpack::cuda
