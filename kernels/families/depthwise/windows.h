#pragma once

#include "kernels/problem/window.h"

namespace convpack::cuda {

template <int Value>
using Number = std::integral_constant<int, Value>;

// Calls `function(size, stride)` with Numbers, for a square window of 3 or 5 at stride 1 or 2.
template <class Function>
void with_small_window(const Window& window, const Function& function) {
  const auto with_stride = [&](auto size) {
    window.w.stride == 1 ? function(size, Number<1>{}) : function(size, Number<2>{});
  };
  window.w.size == 3 ? with_stride(Number<3>{}) : with_stride(Number<5>{});
}

}  // namespace convpack::cuda
