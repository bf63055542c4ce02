// A program that only ever works on its latest result: copies, residuals, gates and activations.
#pragma once

#include <optional>

#include "kernels/problem/mapping.h"

namespace convpack::cuda {

struct Chain {
  static constexpr int kMostTensors = 3, kMostLinks = 4;

  // A scale and a bias, then the next tensor, and then an activation.
  struct Link {
    enum Join { kNone, kAdd, kSubtract, kMultiply, kDivide };

    float scale = 1, bias = -0.f;
    Join join = kNone;
    Activation activation;
  };

  static std::optional<Chain> of(const Program& program);

  int tensor_count = 0, link_count = 1;
  int tensors[kMostTensors];  // Of the mapping, in the order of their use.
  Link links[kMostLinks];
};

}  // namespace convpack::cuda
