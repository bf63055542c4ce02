#include "kernels/families/gemm_sm80/tiles.h"
#include "kernels/families/narrow/narrow.h"

namespace convpack::cuda {

bool suits_narrow(const Convolution& conv, const Queue& queue) {
  constexpr int kWidestSpan = 16, kMostChannels = 32, kMostPixelBytes = 64;
  const auto& [h, w] = conv.window;
  return conv.variation == nullptr && conv.groups == 1 && conv.taps() > 1 &&
         arithmetic_of(conv, queue) != Arithmetic::kFp32 &&
         std::max({h.span(), w.span(), h.stride, w.stride}) <= kWidestSpan && conv.x.c > 0 &&
         conv.x.c <= std::min(kMostChannels, kMostPixelBytes / size_of(conv.type)) &&
         conv.epilogue.y.c <= NarrowLayout::kMaxWarps * NarrowLayout::kFilters &&
         conv.x.has_runs_of(kVectorBytes, conv.type) && is_aligned(conv.weights, kVectorBytes) &&
         conv.epilogue.allows_vectors(conv.type) && conv.epilogue.y.c % 8 == 0;
}

NarrowLayout::NarrowLayout(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  const auto [rows, columns] = kNarrowTiles[plan.tile];
  const Image& y = conv.epilogue.y;
  const Window& window = conv.window;
  squares = rows * columns / (kSide * kSide), filter_groups = ceil_div(y.c, kFilters);
  warps = squares * filter_groups;
  down = ceil_div(y.h, rows), across = ceil_div(y.w, columns), tiles = y.n * down * across;
  patch_height = window.h.inputs_for(rows), patch_width = window.w.inputs_for(columns);
  phase_width = ceil_div(patch_width, window.w.stride);
  runs = conv.x.c * size_of(conv.type) / kVectorBytes, steps = ceil_div(conv.taps() * runs, 2);

  // Odd counts of runs: no conflicts.
  filter_pitch = steps * kStepBytes + kVectorBytes, pixel_pitch = (runs | 1) * kVectorBytes;
  row_pitch = phase_width * window.w.stride * pixel_pitch;
  offsets_at = filter_groups * kFilters * filter_pitch;
  patch_at = offsets_at + round_up<int>(2 * (steps + 1) * sizeof(int), kVectorBytes);
  bytes = patch_at + patch_height * row_pitch;
  fits = warps <= kMaxWarps && bytes <= device.shared_bytes_per_block;
  resident_blocks = std::min(device.resident_blocks(bytes), kResidentWarps / warps);
}

}  // namespace convpack::cuda
