#include <cstdio>
#include <stdexcept>

#include "kernels/cuda/depthwise.h"
#include "kernels/cuda/gemm/tiles.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/stem.h"

namespace convpack::cuda {

void run_conv_plan(const ConvPlan& plan, const Convolution& conv, const Queue& queue) {
  if (conv.depthwise()) return launch_depthwise(plan, conv, queue);
  if (!is_aligned(conv.weights, kVectorBytes)) {
    throw std::invalid_argument("input 'weights' must be aligned to 16 bytes");
  }
  if (plan.path == ConvPath::kStem) return launch_stem(conv, queue);
  if (is_strict_fp32(conv, queue)) return launch_gemm<float, true>(plan, conv, queue);
  with_element_type(
      conv.type, [&](auto element) { launch_gemm<decltype(element), false>(plan, conv, queue); });
}

void convolve(const Convolution& conv, const Queue& queue) {
  const ConvPlan plan = choose_conv_plan(conv, queue);
  if (queue.choice.log_kernels) {
    const Image &x = conv.x, &y = conv.epilogue.y;
    std::fprintf(stderr, "convpack: %dx%dx%dx%d to %dx%dx%dx%d, window %dx%d: %s\n", x.n, x.c, x.h,
                 x.w, y.n, y.c, y.h, y.w, conv.window.h.size, conv.window.w.size,
                 plan.name().c_str());
  }
  run_conv_plan(plan, conv, queue);
}

}  // namespace convpack::cuda
