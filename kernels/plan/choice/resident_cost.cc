#include "kernels/families/resident/layout.h"
#include "kernels/plan/choice/cost.h"

namespace convpack::cuda {

double resident_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  constexpr double kStart = 1.97, kLoadFilterRow = 0.000984, kSplitFilterRow = 0.00109;
  constexpr double kStepStart = 0.00828, kPass = 0.108, kPad = 0.815;
  // For 64 pixels.
  constexpr double kStep = 0.0137, kFinish = 0.137, kActivate = 0.0177;
  constexpr double kLookUp = 0.133, kAddBytes = 0.193, kFewFilters = 0.75;
  constexpr double kLoadRow = 0.00066, kSplitRow = 0.00087, kMoveByte = 3.92e-6;
  // Of the work that is not the busiest unit's, the shares that nothing hides.
  constexpr double kFirstTile = 0.654, kEachTile = 0.279, kFewWarpgroups = 1.65;
  constexpr double kLastRound = 0.821, kFromDram = 0.777;

  const ResidentLayout layout(plan, conv, device);
  const Epilogue& epilogue = conv.epilogue;
  const int tiles = ceil_div(layout.tiles, layout.pixel_blocks), passes = layout.passes;
  const int waves = ceil_div(layout.filter_blocks * conv.groups, device.multiprocessors);
  const bool has_bytes = size_of(conv.type) == 1, has_residual = layout.patches > 1;
  const bool splits_sectors = conv.group_channels() * size_of(conv.type) % kStepBytes != 0;
  const double inner_tiles = 1.0 * std::max(layout.tiles_down - 2, 0) / layout.tiles_down *
                             std::max(layout.tiles_across - 2, 0) / layout.tiles_across;
  const double pads = (epilogue.bytes.x_zero_point != 0 && conv.window.has_padding()) *
                      (1 - layout.tile.has_halo * inner_tiles);

  const double width = layout.tile.pixels / 64.0;
  const double multiply = layout.steps * (kStepStart + width * kStep);
  const double finish = kPass + width * (conv.group_filters() <= 32 ? kFewFilters : 1) *
                                    (kFinish + epilogue.activation.weight() * kActivate +
                                     (epilogue.bytes.lookup != nullptr) * kLookUp +
                                     (has_bytes && has_residual) * kAddBytes);
  const double rows = layout.boxes * layout.box_rows * layout.box_columns;
  const double load =
      rows * (kLoadRow + splits_sectors * kSplitRow) +
      kMoveByte * (rows * layout.slice_bytes + passes * layout.patches * layout.patch_bytes);
  const double busiest = overlapped(passes * overlapped(multiply, finish), load);
  const double rest = passes * (multiply + finish) + load + pads * kPad - busiest;
  const double team = layout.warpgroups, idle = std::ceil(tiles / team) - tiles / team;
  const double work = tiles * (busiest + kEachTile * rest) +
                      (tiles - team) * kFewWarpgroups * rest / (team * team) +
                      idle * kLastRound * passes * (multiply + finish);
  const double filters =
      passes * layout.pass_bytes / layout.slice_bytes *
      (kLoadFilterRow + splits_sectors * kSplitFilterRow * ceil_div(layout.slice_bytes, 64));
  return kStart + waves * (filters + kFirstTile * rest) +
         overlapped(waves * work, kFromDram * memory_microseconds(conv, device));
}

}  // namespace convpack::cuda
