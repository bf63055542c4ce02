#pragma once

#include <cmath>

#include "kernels/compute/portable.h"

namespace convpack {

// docs/operators.md gives each formula and the meaning of alpha and beta.
struct Activation {
  enum Kind {
    kIdentity,
    kRelu,
    kClip,
    kLeakyRelu,
    kHardSigmoid,
    kHardSwish,
    kSigmoid,
    kSilu,
    kGelu,
    kGeluTanh,
  };

  Kind kind = kIdentity;
  float alpha = 0, beta = 0;

  // Takes many values so that the branch on `kind` is paid once for all of them.
  template <int Count>
  CONVPACK_PORTABLE void apply(float (&values)[Count]) const {
    const float a = alpha, b = beta;
    switch (kind) {
      case kIdentity:
        return;
      case kRelu:
        return each(values, [](float x) { return larger(x, 0.f); });
      case kClip:
        return each(values, [=](float x) { return smaller(larger(x, a), b); });
      case kLeakyRelu:
        return each(values, [=](float x) { return x < 0.f ? a * x : x; });
      case kHardSigmoid:
        return each(values, [=](float x) { return smaller(larger(a * x + b, 0.f), 1.f); });
      case kHardSwish:
        return each(values, [=](float x) { return x * fminf(fmaxf(a * x + b, 0.f), 1.f); });
      case kSigmoid:
        return each(values, [=](float x) { return sigmoid(a * x); });
      case kSilu:
        return each(values, [=](float x) { return x * sigmoid(a * x); });
      case kGelu:
        return each(values, [=](float x) { return 0.5f * x * (1.f + erff(a * x)); });
      case kGeluTanh:
        return each(values, [=](float x) { return x * sigmoid(2.f * x * (a + b * x * x)); });
    }
  }

 private:
  template <int Count, class Function>
  static CONVPACK_PORTABLE void each(float (&values)[Count], Function function) {
    CONVPACK_UNROLL
    for (int i = 0; i < Count; ++i) values[i] = function(values[i]);
  }

  static CONVPACK_PORTABLE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
    return __fdividef(1.f, 1.f + __expf(-x));
#else
    return 1.f / (1.f + std::exp(-x));
#endif
  }
};

}  // namespace convpack
