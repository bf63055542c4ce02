#include "kernels/families/resident/layout.h"
#include "kernels/plan/choice/cost.h"

namespace convpack::cuda {

double resident_microseconds(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  constexpr double kStart = 2.02, kLoadFilterRow = 0.000755, kSplitFilterRow = 0.00128;
  constexpr double kStepStart = 0.00843, kPass = 0.119, kPad = 0.457;
  // For 64 pixels.
  constexpr double kStep = 0.0139, kFinish = 0.116, kActivate = 0.0179;
  constexpr double kLookUp = 0.126, kAddBytes = 0.174;
  constexpr double kLoadRow = 0.000438, kSplitRow = 0.00109, kMoveByte = 6.59e-6;
  // Of the work that is not the busiest unit's, the shares that nothing hides.
  constexpr double kFirstTile = 0.846, kEachTile = 0.335, kFewWarpgroups = 1.16;
  constexpr double kFromDram = 0.724;

  const ResidentLayout layout(plan, conv, device);
  const Epilogue& epilogue = conv.epilogue;
  const int tiles = ceil_div(layout.tiles, layout.pixel_blocks), passes = layout.passes;
  const int waves = ceil_div(layout.filter_blocks * conv.groups, device.multiprocessors);
  const bool has_bytes = size_of(conv.type) == 1, has_residual = layout.patches > 1;
  const bool splits_sectors = conv.group_channels() * size_of(conv.type) % kStepBytes != 0;
  const bool pads = epilogue.bytes.x_zero_point != 0 && conv.window.has_padding();

  const double width = layout.tile.pixels / 64.0;
  const double multiply = layout.steps * (kStepStart + width * kStep);
  const double finish = kPass + width * (kFinish + epilogue.activation.weight() * kActivate +
                                         (epilogue.bytes.lookup != nullptr) * kLookUp +
                                         (has_bytes && has_residual) * kAddBytes);
  const double rows = layout.boxes * layout.box_rows * layout.box_columns;
  const double load =
      rows * (kLoadRow + splits_sectors * kSplitRow) +
      kMoveByte * (rows * layout.slice_bytes + passes * layout.patches * layout.patch_bytes);
  const double busiest = overlapped(passes * overlapped(multiply, finish), load);
  const double rest = passes * (multiply + finish) + load + pads * kPad - busiest;
  const double work =
      tiles * (busiest + kEachTile * rest) +
      (tiles - layout.warpgroups) * kFewWarpgroups * rest / (layout.warpgroups * layout.warpgroups);
  const double filters = passes * layout.pass_bytes / layout.slice_bytes *
                         (kLoadFilterRow + splits_sectors * kSplitFilterRow);
  return kStart + waves * (filters + kFirstTile * rest) +
         overlapped(waves * work, kFromDram * memory_microseconds(conv, device));
}

}  // namespace convpack::cuda
