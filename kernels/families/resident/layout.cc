#include "kernels/families/resident/layout.h"

namespace convpack::cuda {
namespace {

// Narrow slices take less room, but the copy engine's time goes by their count.
int slice_bytes_for(int pixel_bytes) {
  if (pixel_bytes <= 32) return 32;
  return pixel_bytes <= 64 || (pixel_bytes > 128 && pixel_bytes <= 192) ? 64 : kSliceBytes;
}

bool can_have_halo(const Window& window) {
  constexpr int kWidestSpan = 32;
  return window.taps() > 1 && std::max(window.h.stride, window.w.stride) <= 2 &&
         std::max(window.h.span(), window.w.span()) <= kWidestSpan;
}

}  // namespace

bool suits_resident(const Convolution& conv, const Device& device) {
  const int size = size_of(conv.type);
  return device.has_wgmma && (size == 1 || is_half(conv.type)) && conv.variation == nullptr &&
         conv.epilogue.patch_moments == nullptr && is_aligned(conv.weights, kVectorBytes) &&
         (conv.group_channels() | conv.group_filters()) * size % kVectorBytes == 0 &&
         conv.depth() > 0 && conv.depth() <= ResidentLayout::kMaxSteps * kStepBytes / size &&
         suits_window_map(conv) && suits_result_maps(conv) && is_matrix(conv.epilogue.y);
}

ResidentLayout::ResidentLayout(const ConvPlan& plan, const Convolution& conv, const Device& device)
    : tile(kResidentTiles[plan.tile]), passes(plan.splits) {
  constexpr int kFilters = ResidentTile::kFilters, kColumns = ResidentTile::kColumns;
  constexpr int kLeastWarpgroups = 2, kSwizzleBytes = 1024;
  const Image& y = conv.epilogue.y;
  const int pixel_bytes = conv.group_channels() * size_of(conv.type), rows = tile.pixels / kColumns;
  slice_bytes = slice_bytes_for(pixel_bytes), slices = ceil_div(pixel_bytes, slice_bytes);
  steps_per_tap = ceil_div(pixel_bytes, kStepBytes), steps = conv.taps() * steps_per_tap;

  const auto& [h, w] = conv.window;
  box_rows = rows + tile.has_halo * (h.span() - 1) / h.stride;
  box_columns = kColumns + tile.has_halo * (w.span() - 1) / w.stride;
  box_bytes = round_up(box_rows * box_columns * slice_bytes, kSwizzleBytes);
  boxes = slices * (tile.has_halo ? h.stride * w.stride : conv.taps());
  stage_bytes = boxes * box_bytes;
  pass_bytes = conv.taps() * slices * kFilters * slice_bytes;
  patch_bytes = tile.pixels * kFilters * size_of(conv.type);
  patches = conv.epilogue.residual_place == Residual::kNone ? 1 : 2;

  tiles_down = ceil_div(y.h, rows), tiles_across = ceil_div(y.w, kColumns);
  tiles = tile.has_halo ? y.n * tiles_down * tiles_across : ceil_div(y.pixels(), tile.pixels);
  filter_blocks = ceil_div(conv.group_filters(), passes * kFilters);
  pixel_blocks = std::clamp(device.multiprocessors / (filter_blocks * conv.groups), 1, tiles);

  const int most = ResidentTile::warpgroups(tile.pixels), rounds = ceil_div(tiles, pixel_blocks);
  const int barrier_bytes = 8 * (1 + most * kBarriers);
  const int room = device.shared_bytes_per_block - passes * pass_bytes -
                   Requantization::kLookupBytes - barrier_bytes;
  const int possible = room / (stage_bytes + patches * patch_bytes);
  fits = steps <= kMaxSteps && possible >= kLeastWarpgroups &&
         (tile.has_halo ? can_have_halo(conv.window) : conv.groups == 1);
  warpgroups = std::clamp(possible, 1, std::min(most, rounds));
  stages = std::min({(room / warpgroups - patches * patch_bytes) / stage_bytes, kMaxStages,
                     ceil_div(rounds, warpgroups)});

  patches_at = warpgroups * stages * stage_bytes;
  filters_at = patches_at + warpgroups * patches * patch_bytes;
  lookup_at = filters_at + passes * pass_bytes;
  barriers_at = lookup_at + Requantization::kLookupBytes;
  bytes = barriers_at + barrier_bytes;
}

ResidentLayout::Step ResidentLayout::step_at(int step, const Window& window) const {
  const int tap = step / steps_per_tap, byte = step % steps_per_tap * kStepBytes;
  const int slice = byte / slice_bytes, within = byte % slice_bytes;
  const Pixel moved = window.tap({}, tap / window.w.size, tap % window.w.size);
  const int down = window.h.stride, across = window.w.stride;
  const int box = tile.has_halo ? moved.h % down * across + moved.w % across : tap;
  const int pixel = tile.has_halo ? moved.h / down * box_columns + moved.w / across : 0;
  return {uint32_t((tap * slices + slice) * ResidentTile::kFilters * slice_bytes + within),
          uint32_t((box * slices + slice) * box_bytes + pixel * slice_bytes + within)};
}

}  // namespace convpack::cuda
