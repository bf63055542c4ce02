#include "kernels/families/depthwise/rolling.h"

#include "kernels/families/depthwise/tiled.h"

namespace convpack::cuda {

bool suits_rolling(const Convolution& conv) {
  if (!is_half(conv.type) || conv.window.w.size > 5) return false;
  if (!conv.has<DepthwiseBlock>()) return suits_depthwise_tiles(conv);
  // The depthwise layer's padding passes through the expansion's activation.
  const Activation& activation = conv.part<DepthwiseBlock>()->expansion.activation;
  float padding[] = {0};
  activation.apply(padding);
  return activation.is_common() && padding[0] == 0;
}

RollingLayout::RollingLayout(const ConvPlan& plan, const Convolution& conv, const Device& device)
    : expands(conv.expands()), projects(conv.projects()) {
  const Image& y = conv.epilogue.y;
  const int size = conv.window.w.size, stride = conv.window.w.stride;
  down = ceil_div(y.h, kRollingRows[plan.tile]), rows = ceil_div(y.h, down);
  across = ceil_div(y.w, 8), strip = 7 * across >= y.w ? 7 : 8;
  pieces = y.n * down * across;
  input_rows = conv.window.h.inputs_for(rows), columns = columns_for(size, stride, strip);
  chunks = ceil_div(conv.groups, kChunkChannels);
  block_chunks = projects ? chunks : plan.splits;
  chunk_groups = ceil_div(chunks, block_chunks);
  runs = 2 * (expands ? ceil_div(conv.x.c, kChunkChannels) : block_chunks);
  // Each chunk takes more than this, which keeps the sizes below within an int.
  fits = block_chunks <= device.shared_bytes_per_block / kMatrixBytes;
  if (!fits) return;

  row_pitch = runs * line_bytes_for(columns);
  result_pitch = (round_up(kPieces * rows * strip, 32) + kPieces) * kVectorBytes;
  expansion_at = input_rows * row_pitch;
  results_at = expansion_at + expands * block_chunks * runs * 2 * kMatrixBytes;
  projection_at = results_at + projects * 2 * chunks * result_pitch;
  bytes = projection_at + projects * 2 * chunks * kProjectionLineBytes;
  fits = bytes <= device.shared_bytes_per_block;
}

}  // namespace convpack::cuda
