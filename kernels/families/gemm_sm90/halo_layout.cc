#include "kernels/families/gemm_sm90/halo_layout.h"

namespace convpack::cuda {
namespace {

bool suits_boxes(const Image& image, DataType type) {
  return image.has_runs_of(kVectorBytes, type) && (image.n == 1 || image.stride_n > 0) &&
         (image.h == 1 || image.stride_h > 0) && (image.w == 1 || image.stride_w > 0);
}

}  // namespace

bool suits_halo(const Convolution& conv) {
  constexpr int kWidestSpan = 32;
  const Epilogue& epilogue = conv.epilogue;
  const Image &y = epilogue.y, &residual = epilogue.residual;
  const auto& [h, w] = conv.window;
  const bool suits_residual =
      epilogue.residual_place == Residual::kNone ||
      (residual.pixels() == y.pixels() && residual.c == y.c && suits_boxes(residual, conv.type));
  return !conv.is_wide() && !conv.is_mixed() && conv.can_pad_with_zeros() &&
         conv.variation == nullptr && conv.groups == 1 && conv.taps() > 1 && h.stride == 1 &&
         w.stride == 1 && std::max(h.span(), w.span()) <= kWidestSpan &&
         epilogue.patch_moments == nullptr && epilogue.allows_vectors(conv.type) &&
         suits_boxes(conv.x, conv.type) && suits_boxes(y, conv.type) && suits_residual;
}

HaloLayout::HaloLayout(const WarpgroupHaloTile& tile, const Convolution& conv, const Device& device)
    : rows(conv.window.h.inputs_for(tile.rows)),
      columns(conv.window.w.inputs_for(tile.columns)),
      slices(ceil_div(conv.x.c, slice_channels(conv.type))),
      steps(ceil_div(conv.x.c, kStepBytes / size_of(conv.type))),
      filter_tiles(ceil_div(conv.epilogue.y.c, tile.filters)),
      tiles_across(ceil_div(conv.epilogue.y.w, tile.columns)),
      tiles_down(ceil_div(conv.epilogue.y.h, tile.rows)),
      tiles(filter_tiles * tiles_across * tiles_down * conv.epilogue.y.n),
      stage_bytes(round_up(rows * columns * kSliceBytes, 1024)) {
  constexpr int kTeams = 2, kLeastSlots = 4, kMostStages = 4;
  // Each block then has the same filters in all of its tiles.
  const int even_blocks = device.multiprocessors / filter_tiles * filter_tiles;
  blocks = std::min(tiles, even_blocks);

  const int slot_bytes = tile.filters * kSliceBytes;
  const int tables = kTeams * table_bytes(tile.filters, conv);
  const int barrier_bytes = WarpgroupLayout::kBarrierBytes + 2 * kMaxSlots * 8;
  const auto bytes_of = [](int patches) { return kTeams * 4 * patches * kPatchBytes; };
  const auto room_beside = [&](int patches) {
    return device.shared_bytes_per_block - bytes_of(patches) - tables - barrier_bytes;
  };
  const auto slots_beside = [&](int patches) {
    return std::min((room_beside(patches) - 2 * stage_bytes) / slot_bytes, kMaxSlots);
  };
  const int64_t all_slots = int64_t{conv.taps()} * slices;
  warp_patches = tile.rows * tile.columns / 64 * ceil_div(tile.filters, slice_channels(conv.type));
  if (size_of(conv.type) > 1 && all_slots > slots_beside(warp_patches) &&
      (all_slots <= slots_beside(kReusedPatches) || slots_beside(warp_patches) < 2 * kLeastSlots)) {
    warp_patches = std::min(warp_patches, kReusedPatches);
  }
  const int patch_bytes = bytes_of(warp_patches), room = room_beside(warp_patches);
  const int most_slots = slots_beside(warp_patches);
  keeps_filters = all_slots <= most_slots;
  slots = keeps_filters ? all_slots : std::min(most_slots, 3 * kLeastSlots);
  stages = std::min((room - slots * slot_bytes) / stage_bytes, kMostStages);

  slots_at = stages * stage_bytes;
  patches_at = slots_at + slots * slot_bytes;
  table_at = patches_at + patch_bytes;
  barriers_at = table_at + tables;
  bytes = barriers_at + barrier_bytes;

  // Only the end of the filters clips a patch.
  const bool clips = tile.filters % slice_channels(conv.type) == 0 || filter_tiles == 1;
  fits = clips && blocks > 0 && (keeps_filters || slots >= kLeastSlots);
}

}  // namespace convpack::cuda
