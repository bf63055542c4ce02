#include "kernels/families/resident/layout.h"
#include "kernels/plan/choice/cost.h"

namespace convpack::cuda {

double resident_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  constexpr double kStart = 1.97, kLoadFilterRow = 0.000984, kSplitFilterRow = 0.00109;
  constexpr double kStepStart = 0.00828, kPass = 0.108, kPad = 0.815;
  // For 64 pixels.
  constexpr double kStep = 0.0137, kFinish = 0.137, kActivate = 0.0177;
  constexpr double kLookUp = 0.133, kAddBytes = 0.193, kFewFilters = 0.88;
  constexpr double kLoadRow = 0.00066, kSplitRow = 0.00087, kMoveByte = 3.92e-6;
  // Of the work that is not the busiest unit's, the shares that nothing hides.
  constexpr double kFirstTile = 0.654, kEachTile = 0.279, kFewWarpgroups = 1.65;
  constexpr double kLastRound = 0.821, kFromDram = 0.777;

  const ResidentLayout layout(plan, conv, device);
  const auto& [own, next, shortcut] = layout.filters;
  const NextLayer* next_layer = conv.next();
  const int tiles = ceil_div(layout.tiles, layout.pixel_blocks);
  const int waves = ceil_div(layout.filter_blocks * conv.groups, device.multiprocessors);
  const bool loads_residual = conv.epilogue.residual_place != Residual::kNone && !conv.shortcut();
  const bool stores_first = !next_layer || !next_layer->reads_alone;
  const bool splits_sectors = conv.group_channels() * size_of(conv.type) % kStepBytes != 0;
  const double inner_tiles = 1.0 * std::max(layout.tiles_down - 2, 0) / layout.tiles_down *
                             std::max(layout.tiles_across - 2, 0) / layout.tiles_across;
  const double pads = conv.pads_with_zero_point() * (1 - layout.tile.has_halo * inner_tiles);

  const double width = layout.tile.pixels / 64.0;
  const auto finish_of = [&](const ResidentFilters& filters, const Epilogue& epilogue) {
    const bool adds_bytes = size_of(conv.type) == 1 && epilogue.residual_place != Residual::kNone;
    const double values = kFinish + epilogue.activation.weight() * kActivate +
                          (epilogue.bytes.lookup != nullptr) * kLookUp + adds_bytes * kAddBytes;
    return filters.passes * (kPass + width * (filters.count <= 32 ? kFewFilters : 1) * values);
  };
  const double multiply = (own.passes * (own.steps + shortcut.steps) + next.passes * next.steps) *
                          (kStepStart + width * kStep);
  const double finish = finish_of(own, conv.epilogue) +
                        (next_layer ? finish_of(next, next_layer->epilogue) : 0) +
                        finish_of(shortcut, {});
  const double rows =
      layout.boxes * layout.box_rows * layout.box_columns + shortcut.slices * layout.tile.pixels;
  const int patches = own.passes * (stores_first + loads_residual) + next.passes;
  const double load = rows * (kLoadRow + splits_sectors * kSplitRow) +
                      kMoveByte * (rows * own.slice_bytes + patches * layout.patch_bytes);
  const double busiest = overlapped(overlapped(multiply, finish), load);
  const double rest = multiply + finish + load + pads * kPad - busiest;
  const double team = layout.warpgroups, idle = std::ceil(tiles / team) - tiles / team;
  const double work = tiles * (busiest + kEachTile * rest) +
                      (tiles - team) * kFewWarpgroups * rest / (team * team) +
                      idle * kLastRound * (multiply + finish);
  const double filter_row =
      kLoadFilterRow + splits_sectors * kSplitFilterRow * ceil_div(own.slice_bytes, 64);
  double filters = own.bytes() / own.slice_bytes * filter_row;
  double memory = memory_microseconds(conv, device);
  if (next_layer) {
    filters += next.bytes() / next.slice_bytes * kLoadFilterRow;
    memory += pass_microseconds(next_layer->epilogue.y, conv.type, device) -
              !stores_first * pass_microseconds(conv.epilogue.y, conv.type, device);
  }
  if (conv.shortcut()) {
    filters += shortcut.bytes() / shortcut.slice_bytes * kLoadFilterRow;
    memory += memory_microseconds(conv.preceding(), device) -
              2 * pass_microseconds(conv.epilogue.y, conv.type, device);
  }
  return kStart + waves * (filters + kFirstTile * rest) +
         overlapped(waves * work, kFromDram * memory);
}

}  // namespace convpack::cuda
