#include "kernels/families/stem/pooled.h"

namespace convpack::cuda {

bool suits_pooled_stem(const Convolution& conv, const Device& device) {
  // It pools the sums, which needs an epilogue that keeps their order.
  const Epilogue& epilogue = conv.epilogue;
  return device.has_wgmma && conv.pool_after() != nullptr &&
         conv.pool_after()->window.is_square(3, 2) &&
         (conv.window.is_square(3, 2) || conv.window.is_square(7, 2)) &&
         epilogue.activation.keeps_order() && !epilogue.post_affine &&
         epilogue.bytes.lookup == nullptr && is_aligned(conv.weights, kVectorBytes);
}

PooledLayout::PooledLayout(const Convolution& conv, const Device& device)
    : across(ceil_div(conv.epilogue.y.w, kMostColumns)),
      columns(ceil_div(conv.epilogue.y.w, across)) {
  // In the time that a row takes on the tensor cores. A warpgroup alone leaves them idle in
  // between.
  constexpr double kStart = 6, kFirstRow = 0.5, kRowAlone = 2.2;
  constexpr int kMostPieces = 64;
  const Image& y = conv.epilogue.y;
  double least = INFINITY;
  for (int pieces = 1; pieces <= std::min(y.h, kMostPieces); ++pieces) {
    const int height = ceil_div(y.h, pieces), count = ceil_div(y.h, height);
    const int64_t each = ceil_div<int64_t>(int64_t{y.n} * across * count * ceil_div(y.c, kFilters),
                                           device.multiprocessors);
    const int together = std::clamp<int64_t>(each, 1, kMostWarpgroups);
    const double time = ceil_div<int64_t>(each, together) *
                        (kStart + std::max<double>(together, kRowAlone) * (kFirstRow + height));
    if (time < least) least = time, down = count, rows = height, warpgroups = together;
  }
}

}  // namespace convpack::cuda
