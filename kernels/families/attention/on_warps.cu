#include "kernels/families/attention/attention.cuh"
#include "kernels/families/attention/multiply.cuh"
#include "kernels/families/kernels.h"

namespace convpack::cuda {

void run(const Attention& attention, const Queue& queue) {
  if (uses_warpgroups(attention.type, queue)) return launch_on_warpgroups(attention, queue);
  with_float_type(attention.type, [&](auto element) {
    launch_attention<WarpPanels<decltype(element)>, AttentionLayout::kWidestOnWarps>(attention,
                                                                                     queue);
  });
}

void run(const Multiplication& multiplication, const Queue& queue) {
  if (uses_warpgroups(multiplication.type, queue))
    return launch_on_warpgroups(multiplication, queue);
  with_float_type(multiplication.type, [&](auto element) {
    launch_multiply<WarpPanels<decltype(element)>>(multiplication, queue);
  });
}

}  // namespace convpack::cuda
