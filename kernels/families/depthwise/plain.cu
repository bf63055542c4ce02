// A thread for each few outputs, where no matrix product serves.
#include "kernels/families/depthwise/plain.h"

#include "kernels/families/depthwise/direct.h"
#include "kernels/families/support/for_each_output.cuh"
#include "kernels/problem/plain_outputs.h"

namespace convpack::cuda {

void launch_plain(const Convolution& conv, const Queue& queue) {
  const Image& y = conv.epilogue.y;
  if (conv.is_wide() && conv.has_usual_epilogue() && conv.variation == nullptr &&
      has_depthwise_vectors(conv)) {
    return with_short_type(conv.type, [&](auto element) {
      for_each_output(y, 8, DepthwiseOutput<decltype(element), 8>{conv}, queue);
    });
  }
  if (conv.is_wide() || conv.is_mixed()) {
    return with_plain_output(conv,
                             [&](const auto& output) { for_each_output(y, 2, output, queue); });
  }
  with_float_type(conv.type, [&](auto element) {
    using T = decltype(element);
    constexpr int kWidth = kVectorWidth<T>;
    has_depthwise_vectors(conv) && conv.part<Planes>()->stride % kWidth == 0
        ? for_each_output(y, kWidth, VolumeOutput<T, kWidth>{conv}, queue)
        : for_each_output(y, 1, VolumeOutput<T, 1>{conv}, queue);
  });
}

}  // namespace convpack::cuda
