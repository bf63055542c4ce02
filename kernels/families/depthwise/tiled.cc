#include "kernels/families/depthwise/tiled.h"

#include "kernels/families/depthwise/direct.h"

namespace convpack::cuda {

bool suits_depthwise_tiles(const Convolution& conv) {
  const auto& [h, w] = conv.window;
  return size_of(conv.type) <= 2 && has_depthwise_vectors(conv) &&
         has_unrolled_window(conv.window) && h.dilation == 1 && w.dilation == 1 &&
         h.stride == w.stride && w.stride <= (w.size < 7 ? 2 : 1);
}

TiledLayout::TiledLayout(const ConvPlan& plan, const Convolution& conv, const Device& device)
    : expands(conv.expands()), projects(conv.projects()) {
  const DepthwiseTile& tile = kDepthwiseTiles[plan.tile];
  const Image &x = conv.x, &y = conv.epilogue.y;
  const int size = conv.window.w.size, stride = conv.window.w.stride;
  tile_rows = ceil_div(y.h, tile.rows);
  tile_columns = ceil_div(y.w, tile.width());
  chunks = ceil_div(conv.groups, kChunkChannels);
  chunks_per_block = projects ? ceil_div(chunks, plan.splits) : plan.splits;
  chunk_groups = ceil_div(chunks, chunks_per_block);
  patch_height = (tile.rows - 1) * stride + size;
  patch_width = (tile.width() - 1) * stride + size;
  // The halves of a warp work on adjacent rows, which must then fall in different banks.
  patch_pitch = stride == 1 ? (patch_width | 1) * kChunkBytes : patch_width * kChunkBytes + 32;
  steps = expands ? ceil_div(2 * x.c, kStepBytes) : 0;
  input_pitch = steps * kStepBytes + kVectorBytes;  // An odd count of runs: no conflicts.

  const int inputs = expands ? std::min(patch_height, x.h) * std::min(patch_width, x.w) : 0;
  const int most_pixels = tile.threads / 32 * kPixelsPerWarp;
  results_at = patch_height * patch_pitch;
  inputs_at = results_at + projects * most_pixels * kChunkBytes;
  filters_at = inputs_at + inputs * input_pitch;
  places_at = filters_at + expands * kChunkChannels * input_pitch;
  bytes = places_at + inputs * sizeof(int);

  // The blocks of a cluster add their sums through memory that is free by then.
  if (projects && chunk_groups > 1)
    bytes = std::max<int>(bytes, most_pixels * kChunkChannels * sizeof(float));

  // Taking several chunks saves nothing but loading the expansion's input again.
  const bool can_vary =
      (projects ? plan.splits <= device.largest_cluster : expands) && plan.splits < 2 * chunks;
  fits = bytes <= device.shared_bytes_per_block && (plan.splits == 1 || can_vary) &&
         (!projects || tile.rows * tile.width() <= most_pixels);
}

}  // namespace convpack::cuda
