#include "kernels/families/gemm_sm90/layout.h"

#include "kernels/families/gemm_sm80/shift_runs.h"

namespace convpack::cuda {
namespace {

// The limits of a tensor map in im2col mode, whose fields are narrower in three dimensions.
bool suits_im2col(const WindowAxis& axis, int limit) {
  return axis.stride <= 8 && axis.span() <= limit && in_range(axis.pad_before, limit) &&
         in_range(axis.pad_after, limit);
}

constexpr int kImageLimit = 128, kVolumeLimit = 16;

bool suits_im2col(const Window& window, int limit = kImageLimit) {
  return suits_im2col(window.h, limit) && suits_im2col(window.w, limit);
}

// The engine finds the output's size from the window by itself.
bool gives_size(const WindowAxis& axis, int input, int output) {
  const int room = input + axis.pad_before + axis.pad_after - axis.span();
  return room >= 0 && room / axis.stride + 1 == output;
}

bool suits_input(const Convolution& conv) {
  if (conv.has<ShiftMap>()) return true;  // Threads load it.
  if (conv.norm_before() != nullptr) {
    const Join& join = *conv.part<Join>();
    return join.inputs.size() == 1 && join.inputs[0].pixels() == conv.x.pixels() &&
           is_matrix(join.inputs[0]) && is_aligned(join.norm, kVectorBytes);
  }
  if (conv.has<Join>()) {
    const Join& join = *conv.part<Join>();
    return join.inputs.size() == 2 && join.inputs[0].c % slice_channels(conv.type) == 0 &&
           suits_im2col(join.last_window);
  }
  if (conv.has<Gate>() && !is_aligned(conv.part<Gate>()->factors, kVectorBytes)) return false;
  // The last slice of a narrower group would read into the next one.
  const bool whole_slices =
      conv.groups == 1 || conv.group_channels() % slice_channels(conv.type) == 0;
  return conv.can_pad_with_zeros() && whole_slices && suits_window_map(conv);
}

// A block starts wherever the previous kernel first leaves room. So two may share one
// multiprocessor's path to L2 while others idle, unless each takes over half of shared memory. That
// also delays their start, which few blocks or short ones do not make up for.
bool needs_spreading(const WarpgroupTile& tile, int tiles, int splits, int slices,
                     const Device& device) {
  constexpr int kLeastLoadedBytes = 256 << 10;
  const int64_t blocks = int64_t{tiles} * splits;
  return tile.resident_blocks > 1 && blocks <= usable_multiprocessors(splits, device) &&
         blocks > device.multiprocessors * 2 / 3 &&
         int64_t{slices} * tile.stage_bytes() >= kLeastLoadedBytes;
}

}  // namespace

bool suits_window_map(const Convolution& conv) {
  const Image &x = conv.x, &y = conv.epilogue.y;
  const Planes planes = conv.planes_or_one();
  const int outputs = y.h / planes.output_rows.value();
  const bool suits_axes =
      !conv.has<Planes>()
          ? suits_im2col(conv.window) && is_matrix(x)
          : suits_im2col(conv.window, kVolumeLimit) && suits_im2col(planes.window, kVolumeLimit) &&
                !planes.upsamples && gives_size(planes.window, planes.count, outputs);
  return suits_axes && x.has_runs_of(kVectorBytes, conv.type) &&
         planes.stride * size_of(conv.type) % kVectorBytes == 0 &&
         gives_size(conv.window.h, x.h, planes.output_rows.value()) &&
         gives_size(conv.window.w, x.w, y.w);
}

bool suits_shift_map(const Convolution& conv) {
  const auto suits = [](const WindowAxis& axis, int input, int output) {
    return suits_im2col(axis, kVolumeLimit) && gives_size(axis, input, output);
  };
  const Image &x = conv.x, &y = conv.epilogue.y;
  return is_matrix(x) && suits(conv.window.h, x.h, y.h) && suits(conv.window.w, x.w, y.w);
}

bool is_matrix(const Image& image) {
  const int64_t pitch = pixel_pitch(image);
  return pitch >= image.c && (image.h == 1 || image.stride_h == pitch * image.w) &&
         (image.n == 1 || image.stride_n == pitch * image.w * image.h);
}

bool suits_result_maps(const Convolution& conv) {
  const Epilogue& epilogue = conv.epilogue;
  const Image &y = epilogue.y, &residual = epilogue.residual;
  const bool suits_residual =
      epilogue.residual_place == Residual::kNone ||
      (residual.pixels() == y.pixels() && residual.c == y.c && is_matrix(residual) &&
       residual.has_runs_of(kVectorBytes, conv.type));
  return !conv.is_mixed() && epilogue.allows_vectors(conv.type) &&
         y.has_runs_of(kVectorBytes, conv.type) && suits_residual;
}

bool suits_tensor_maps(const Convolution& conv) {
  const bool suits_weights =
      !conv.is_wide() || (conv.epilogue.bytes.split_weights && conv.depth() <= kMostShortDepth);
  return conv.depth() > 0 && suits_weights && suits_result_maps(conv) && suits_input(conv);
}

WarpgroupLayout::WarpgroupLayout(const WarpgroupTile& tile, int splits, const Convolution& conv,
                                 const Device& device)
    : slices_per_tap(ceil_div(conv.group_channels(), slice_channels(conv.type))),
      slices(conv.taps() * slices_per_tap),
      slices_per_split(ceil_div(slices, splits)),
      filter_tiles(ceil_div(conv.group_filters(), tile.filters)),
      pixel_tiles(ceil_div(conv.epilogue.y.pixels(), tile.pixels)),
      tiles(filter_tiles * pixel_tiles * conv.groups) {
  const int warpgroups = tile.teams * tile.warpgroups;
  const int inbox_bytes = tile.pixels * tile.filters * sizeof(float) / splits * (splits - 1);
  const int tables =
      warpgroups / table_sharers(tile.filters, tile.warpgroups) * table_bytes(tile.filters, conv);
  const int factor_bytes = conv.has<Gate>() || conv.norm_before() != nullptr ? kFactorBytes : 0;
  const bool is_spread = needs_spreading(tile, tiles, splits, slices_per_split, device);
  const int resident = is_spread ? 1 : tile.resident_blocks;
  const int most_stages = is_spread ? kMaxStages : tile.stages;
  const int budget = std::min(device.shared_bytes_per_block,
                              device.shared_bytes_per_multiprocessor / resident - 1024);
  const auto bytes_of = [&](int patches) {
    return tile.teams * std::min(tile.pixels, 64 * tile.warpgroups) * patches * kSliceBytes;
  };
  const auto room_beside = [&](int patches) {
    const int rest = bytes_of(patches) + inbox_bytes + tables + kBarrierBytes;
    return std::min(most_stages, (budget - rest) / (tile.stage_bytes() + factor_bytes));
  };

  // Waiting for a patch costs each tile a little, and waiting for a residual more.
  const int deep = conv.epilogue.residual_place == Residual::kNone ? 8 : 32;
  warp_patches =
      tile.rows() / (64 * tile.warpgroups) * ceil_div(tile.filters, slice_channels(conv.type));
  if (size_of(conv.type) > 1 && room_beside(kReusedPatches) > room_beside(warp_patches) &&
      room_beside(warp_patches) < (slices_per_split >= deep ? 4 : 3)) {
    warp_patches = kReusedPatches;
  }
  const int patch_bytes = bytes_of(warp_patches), room = room_beside(warp_patches);

  // A block that shares its tile with others takes no second one.
  blocks = splits > 1 ? tiles : std::min(tiles, tile.resident_blocks * device.multiprocessors);
  stages = std::min<int64_t>(room, int64_t{slices_per_split} * ceil_div(tiles, blocks));
  loaders_fence = slices == 1 && stages > kHandOverDelay && tiles > blocks * stages;
  factors_at = stages * tile.stage_bytes();
  patches_at = factors_at + stages * factor_bytes;
  inbox_at = patches_at + patch_bytes;
  table_at = inbox_at + inbox_bytes;
  barriers_at = table_at + tables;
  bytes = barriers_at + kBarrierBytes;
  if (is_spread) bytes = std::max(bytes, device.shared_bytes_per_multiprocessor / 2);

  // Only the end of the filters clips a patch, and not the end of a tile or of a group.
  const bool clips = conv.groups == 1
                         ? tile.filters % slice_channels(conv.type) == 0 || filter_tiles == 1
                         : tile.filters % slice_channels(conv.type) == 0 &&
                               conv.group_filters() % tile.filters == 0;
  const bool can_split = tile.teams == 1 && tile.pixels == tile.rows() && !conv.is_wide() &&
                         (splits - 1) * slices_per_split < slices && !conv.has<PixelNorm>();
  const Image& y = conv.epilogue.y;
  const int images = std::min(y.n, 1 + ceil_div(tile.pixels - 1, y.h * y.w));
  fits = room >= 3 && clips && (splits == 1 || can_split) &&
         (!conv.has<Gate>() || images <= kGatedImages);
}

ShiftLoads ShiftLoads::of(const Convolution& conv, const ShiftRuns& shift,
                          const WarpgroupLayout& layout) {
  const uint64_t by_threads =
      suits_shift_map(conv) && !layout.loaders_fence ? shift.mixed_slices : ~uint64_t{0};
  // With no stride, other pixels want the rest of a line. With one, a narrow pixel's pieces are so
  // short that DRAM serves a whole line as fast. A pixel of one line is fetched whole anyway.
  constexpr int kNarrowPixelBytes = 512;
  const int pixel_bytes = conv.x.c * size_of(conv.type);
  const bool has_stride = conv.window.h.stride > 1 || conv.window.w.stride > 1;
  return {by_threads, layout.loaders_fence ? 0 : by_threads,
          has_stride ? pixel_bytes <= kNarrowPixelBytes : pixel_bytes > kSliceBytes};
}

}  // namespace convpack::cuda
