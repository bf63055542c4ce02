#include "kernels/families/stem/stem.h"
#include "kernels/families/support/sizes.h"

namespace convpack::cuda {

StemLayout::StemLayout(const ConvPlan& plan, const Convolution& conv, const Device& device)
    : filters(conv.epilogue.y.c <= 32 ? 32 : 64),
      pool(conv.pool_after() != nullptr ? conv.pool_after()->window : Window{}) {
  const Image& y = conv.epilogue.y;
  const int pixels = kStemThreads[plan.tile], pixel_bytes = kChannels * size_of(conv.type);

  // The shape that needs the fewest tiles, and among equals the smallest patch.
  std::pair<int64_t, int64_t> best{INT64_MAX, 0};
  for (int rows = 1; rows <= 16 && pool.h.inputs_for(rows) * pool.w.span() <= pixels; ++rows) {
    const int room = pixels / pool.h.inputs_for(rows);
    const int columns = std::min(y.w, (room - pool.w.span()) / pool.w.stride + 1);
    const std::pair cost{int64_t{ceil_div(y.h, rows)} * ceil_div(y.w, columns),
                         conv.window.h.inputs_for(pool.h.inputs_for(rows)) *
                             conv.window.w.inputs_for(pool.w.inputs_for(columns))};
    if (cost < best) best = cost, output_height = rows, output_width = columns;
  }
  height = pool.h.inputs_for(output_height), width = pool.w.inputs_for(output_width);
  fits = best.second <= device.shared_bytes_per_block / pixel_bytes;
  if (!fits) return;

  patch_height = conv.window.h.inputs_for(height), patch_width = conv.window.w.inputs_for(width);
  steps = ceil_div(conv.window.taps() * pixel_bytes, kStepBytes);
  result_pitch = filters + kVectorBytes / size_of(conv.type);
  lookup_at = steps * filters * kStepBytes;
  offsets_at = lookup_at + (conv.epilogue.bytes.lookup != nullptr) * Requantization::kLookupBytes;
  patch_at = offsets_at + steps * 8 * sizeof(int);
  results_at = patch_at + round_up(patch_height * patch_width * pixel_bytes, kVectorBytes);
  bytes = results_at + (conv.pool_after() != nullptr) * pixels * result_pitch * size_of(conv.type);
  fits = bytes <= device.shared_bytes_per_block;
}

}  // namespace convpack::cuda
