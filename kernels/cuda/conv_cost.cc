#include "kernels/cuda/conv_plan.h"
#include "kernels/cuda/depthwise.h"
#include "kernels/cuda/gemm/tiles.h"

namespace convpack::cuda {

double estimated_cost(const ConvPlan& plan, const Convolution& conv, const Device& device) {
  const Image& y = conv.epilogue.y;
  if (plan.path == ConvPath::kStem) return 0;
  if (plan.path == ConvPath::kDepthwiseAny) return 3;
  if (plan.path == ConvPath::kDepthwisePixel) return 2;
  if (plan.path == ConvPath::kDepthwiseStrip) return y.pixels() * y.c > 600000 ? 1 : 2.5;
  const GemmTile& t = kGemmTiles[plan.tile];
  const double blocks = double(ceil_div(y.pixels(), t.pixels)) *
                        ceil_div(conv.group_filters(), t.filters) * conv.groups * plan.splits;
  const int slices = ceil_div(depth_slices(conv), plan.splits);
  const double per = std::ceil(blocks / device.multiprocessors);
  return per * (slices * (0.04 + (t.pixels + t.filters) * 0.0016) + t.pixels * t.filters * 1e-4 +
                (plan.splits > 1) * 0.8);
}

}  // namespace convpack::cuda
