#pragma once

#include "kernels/problem/portable.h"

namespace convpack::cuda {

// The order in which a kernel takes its tiles, which never changes a result. Each launch runs
// against the one before it, and so starts on the part of its input that is still in L2. A plan's
// runner may name an earlier one.
struct Sweep {
  static bool& latest_went_backwards() {
    thread_local bool backwards = false;
    return backwards;
  }

  static Sweep next(int tiles) {
    return (latest_went_backwards() ^= true) ? Sweep{tiles - 1, -1} : Sweep{0, 1};
  }

  Sweep over(int tiles) const { return {step < 0 ? tiles - 1 : 0, step}; }

  CONVPACK_PORTABLE int operator()(int index) const { return first + step * index; }

  int first, step;
};

}  // namespace convpack::cuda
