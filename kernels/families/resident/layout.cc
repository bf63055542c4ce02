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
  return device.has_wgmma && (size == 1 || is_half(conv.type)) &&
         (!conv.variation || conv.has<Chained>()) &&
         (!conv.next() || suits_resident(conv.following(), device)) &&
         (!conv.shortcut() || suits_resident(conv.preceding(), device)) &&
         conv.epilogue.patch_moments == nullptr && is_aligned(conv.weights, kVectorBytes) &&
         (conv.group_channels() | conv.group_filters()) * size % kVectorBytes == 0 &&
         conv.depth() > 0 && conv.depth() <= ResidentLayout::kMaxSteps * kStepBytes / size &&
         suits_window_map(conv) && suits_result_maps(conv) && is_matrix(conv.epilogue.y);
}

ResidentFilters::ResidentFilters(const Convolution& conv, int slice_bytes, int passes)
    : count(conv.group_filters()),
      taps(conv.taps()),
      slice_bytes(slice_bytes),
      slices(ceil_div(conv.group_channels() * size_of(conv.type), slice_bytes)),
      steps_per_tap(ceil_div(conv.group_channels() * size_of(conv.type), kStepBytes)),
      steps(taps * steps_per_tap),
      passes(passes),
      pass_bytes(taps * slices * ResidentTile::kFilters * slice_bytes) {}

ResidentLayout::ResidentLayout(const ConvPlan& plan, const Convolution& conv, const Device& device)
    : tile(kResidentTiles[plan.tile]) {
  constexpr int kFilters = ResidentTile::kFilters, kColumns = ResidentTile::kColumns;
  constexpr int kLeastWarpgroups = 2, kSwizzleBytes = 1024;
  const Image& y = conv.epilogue.y;
  const int size = size_of(conv.type), rows = tile.pixels / kColumns;
  const bool has_next = conv.next();
  auto& [own, next, shortcut] = filters;
  own = {conv, slice_bytes_for(conv.group_channels() * size), plan.splits};
  if (has_next) {
    const Convolution following = conv.following();
    next = {following, kFilters * size,
            std::min(ceil_div(following.epilogue.y.c, kFilters), kMaxPasses)};
  }
  if (conv.shortcut())
    shortcut = {conv.preceding(), slice_bytes_for(conv.shortcut()->x.c * size), own.passes};
  next.first_step = own.steps, shortcut.first_step = own.steps + next.steps;

  const auto& [h, w] = conv.window;
  box_rows = rows + tile.has_halo * (h.span() - 1) / h.stride;
  box_columns = kColumns + tile.has_halo * (w.span() - 1) / w.stride;
  box_bytes = round_up(box_rows * box_columns * own.slice_bytes, kSwizzleBytes);
  boxes = own.slices * (tile.has_halo ? h.stride * w.stride : own.taps);
  shortcut_at = boxes * box_bytes;
  stage_bytes = shortcut_at + shortcut.slices * shortcut.slice_bytes * tile.pixels;
  patch_bytes = tile.pixels * kFilters * size;
  patches = 1 + (has_next ? own.passes : conv.epilogue.residual_place != Residual::kNone);

  tiles_down = ceil_div(y.h, rows), tiles_across = ceil_div(y.w, kColumns);
  tiles = tile.has_halo ? y.n * tiles_down * tiles_across : ceil_div(y.pixels(), tile.pixels);
  filter_blocks = ceil_div(own.count, own.passes * kFilters);
  pixel_blocks = std::clamp(device.multiprocessors / (filter_blocks * conv.groups), 1, tiles);

  const int most = ResidentTile::warpgroups(tile.pixels), rounds = ceil_div(tiles, pixel_blocks);
  const int barrier_bytes = 8 * (1 + most * kBarriers);
  const int room = device.shared_bytes_per_block - own.bytes() - next.bytes() - shortcut.bytes() -
                   2 * Requantization::kLookupBytes - barrier_bytes;
  const int possible = room / (stage_bytes + patches * patch_bytes);
  fits = shortcut.first_step + shortcut.steps <= kMaxSteps && possible >= kLeastWarpgroups &&
         (tile.has_halo ? can_have_halo(conv.window) && !conv.shortcut() : conv.groups == 1) &&
         (!has_next || (filter_blocks == 1 && next.count <= next.passes * kFilters));
  warpgroups = std::clamp(possible, 1, std::min(most, rounds));
  stages = std::min({(room / warpgroups - patches * patch_bytes) / stage_bytes, kMaxStages,
                     ceil_div(rounds, warpgroups)});

  patches_at = warpgroups * stages * stage_bytes;
  own.at = patches_at + warpgroups * patches * patch_bytes, next.at = own.at + own.bytes();
  shortcut.at = next.at + next.bytes();
  own.lookup_at = shortcut.at + shortcut.bytes();
  next.lookup_at = own.lookup_at + Requantization::kLookupBytes;
  barriers_at = next.lookup_at + Requantization::kLookupBytes;
  bytes = barriers_at + barrier_bytes;
}

ResidentLayout::Step ResidentLayout::step_at(int layer, int step, const Window& window) const {
  const ResidentFilters& own = filters[layer];
  const int tap = step / own.steps_per_tap, byte = step % own.steps_per_tap * kStepBytes;
  const int slice = byte / own.slice_bytes, within = byte % own.slice_bytes;
  const uint32_t weights =
      (tap * own.slices + slice) * ResidentTile::kFilters * own.slice_bytes + within;
  if (layer != kOwnLayer)
    return {weights, uint32_t(slice * tile.pixels * own.slice_bytes + within)};

  const Pixel moved = window.tap({}, tap / window.w.size, tap % window.w.size);
  const int down = window.h.stride, across = window.w.stride;
  const int box = tile.has_halo ? moved.h % down * across + moved.w % across : tap;
  const int pixel = tile.has_halo ? moved.h / down * box_columns + moved.w / across : 0;
  return {weights,
          uint32_t((box * own.slices + slice) * box_bytes + pixel * own.slice_bytes + within)};
}

}  // namespace convpack::cuda
