#include "kernels/families/int8/resident.h"

namespace convpack::cuda {

bool suits_resident(const Convolution& conv, const Device& device) {
  return device.has_wgmma && bits_of(conv.type) == 8 && conv.groups == 1 &&
         conv.variation == nullptr && suits_tensor_maps(conv) && is_matrix(conv.epilogue.y) &&
         is_aligned(conv.weights, kVectorBytes) &&
         conv.depth() <= ResidentLayout::kMaxSteps * kStepBytes;
}

ResidentLayout::ResidentLayout(const ConvPlan& plan, const Convolution& conv, const Device& device)
    : tile(kResidentTiles[plan.tile]),
      groups(plan.splits),
      slice_bytes(conv.x.c <= 32   ? 32
                  : conv.x.c <= 64 ? 64
                                   : kSliceBytes),
      slices(ceil_div(conv.x.c, slice_bytes)),
      steps_per_tap(ceil_div(conv.x.c, kStepBytes)),
      steps(conv.taps() * steps_per_tap) {
  constexpr int kSide = ResidentTile::kSide, kLeastWarpgroups = 3;
  const Image& y = conv.epilogue.y;
  box_rows = tile.has_halo ? conv.window.h.inputs_for(kSide) : kSide;
  box_columns = tile.has_halo ? conv.window.w.inputs_for(kSide) : kSide;
  box_bytes = round_up(box_rows * box_columns * slice_bytes, 1024);
  boxes = tile.has_halo ? slices : slices * conv.taps();
  stage_bytes = boxes * box_bytes;

  tiles_down = ceil_div(y.h, kSide), tiles_across = ceil_div(y.w, kSide);
  tiles =
      tile.has_halo ? y.n * tiles_down * tiles_across : ceil_div(y.pixels(), ResidentTile::kPixels);
  const int filters = groups * tile.filters;
  filter_blocks = ceil_div(y.c, filters);
  pixel_blocks = std::clamp(device.multiprocessors / filter_blocks, 1, tiles);

  table_rows = 2 + (conv.epilogue.bytes.edge_biases ? Overhangs(conv.window).count() : 1);
  const int filter_bytes = filters * steps * kStepBytes;
  const int table_bytes = table_rows * filters * sizeof(float);
  const int barrier_bytes = ResidentTile::warpgroups(tile.filters) * kMaxStages * 8;
  const int room = (device.shared_bytes_per_block - filter_bytes - table_bytes -
                    Requantization::kLookupBytes - barrier_bytes) /
                   stage_bytes;
  fits = steps <= kMaxSteps && room >= kLeastWarpgroups;
  warpgroups = std::clamp(room, 1, ResidentTile::warpgroups(tile.filters));
  if (getenv("XW")) warpgroups = std::min(warpgroups, atoi(getenv("XW")));
  stages = std::min({room / warpgroups, kMaxStages, ceil_div(tiles, pixel_blocks * warpgroups)});
  if (getenv("XS")) stages = std::min(stages, atoi(getenv("XS")));

  filters_at = warpgroups * stages * stage_bytes;
  lookup_at = filters_at + filter_bytes;
  tables_at = lookup_at + Requantization::kLookupBytes;
  barriers_at = tables_at + table_bytes;
  bytes = barriers_at + barrier_bytes;
}

int ResidentLayout::step_at(int step, const Window& window) const {
  const int tap = step / steps_per_tap, channel = step % steps_per_tap * kStepBytes;
  const Pixel moved = window.tap({}, tap / window.w.size, tap % window.w.size);
  return (tile.has_halo ? (moved.h * box_columns + moved.w) * slice_bytes
                        : tap * slices * box_bytes) +
         channel / slice_bytes * box_bytes + channel % slice_bytes;
}

}  // namespace convpack::cuda
