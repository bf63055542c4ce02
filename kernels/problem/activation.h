#pragma once

#include <cmath>
#include <cstring>

#include "kernels/problem/portable.h"

namespace convpack {

// The instructions of docs/regions.md that kernels have compiled in, with b and c as alpha and
// beta.
class Activation {
 public:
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
    kMish,
    kElu,
    kSquaredRelu,  // Two instructions: a ReLU, and its result times itself.
  };

  Activation(Kind kind = kIdentity, float alpha = 0, float beta = 0)
      : flag_(1 << kind), alpha_(alpha), beta_(beta) {}

  // The same, and then the instruction float8 with that scale.
  Activation in_float8(float scale) const {
    Activation rounded = *this;
    rounded.flag_ = (flag_ & ~(1 << kIdentity)) | kRounds;
    rounded.grid_ = scale, rounded.grid_reciprocal_ = 1 / scale;
    return rounded;
  }

  // Takes many values so that the branch on the kind is paid once for all of them. `T` is the type
  // of the results.
  template <class T = float, int Count>
  CONVPACK_PORTABLE void apply(float (&values)[Count]) const {
    if (is(kIdentity)) return;
    apply_common<T>(values);
    if (!(flag_ & ~kCommon)) return;
    // The rarer ones go round in quarters, which halves an epilogue's code and its time to compile.
    constexpr int kPart = Count >= 16 && Count % 4 == 0 ? Count / 4 : Count;
    CONVPACK_KEEP_LOOP
    for (int done = 0; done < Count; done += kPart) {
      float part[kPart];
      CONVPACK_UNROLL
      for (int i = 0; i < kPart; ++i) part[i] = values[i];
      apply_rare(part);
      if (flag_ & kRounds) each(part, [&](float x) { return grid_ * e4m3(x * grid_reciprocal_); });
      CONVPACK_UNROLL
      for (int i = 0; i < Count; ++i)
        values[i] = i + kPart < Count ? values[(i + kPart) % Count] : part[i % kPart];
    }
  }

  // Roughly, the instructions that a value takes.
  int weight() const {
    if (flag_ & kRounds) return 14;
    if (is_lean() || is(kClip) || is(kHardSwish) || is(kLeakyRelu)) return 2 * !is(kIdentity);
    return is(kSilu) ? 10 : 14;
  }

  bool is_identity() const { return is(kIdentity); }
  bool is_lean() const { return is(kIdentity) || flag_ == 1 << kRelu; }

  // For a kernel that has no room for the code of the others.
  template <int Count>
  CONVPACK_PORTABLE void apply_lean(float (&values)[Count]) const {
    if (is(kRelu)) each(values, [](float x) { return larger(x, 0.f); });
  }

  // Whether a larger value never gives a smaller result.
  bool keeps_order() const {
    return is_lean() || flag_ == 1 << kClip || (flag_ == 1 << kLeakyRelu && alpha_ >= 0);
  }

  bool is_common() const { return is(kIdentity) || !(flag_ & ~kCommon); }

  template <class T, int Count>
  CONVPACK_PORTABLE void apply_common(float (&values)[Count]) const {
    const float a = alpha_, b = beta_;
    if (is(kRelu)) return each(values, [](float x) { return larger(x, 0.f); });
    if (is(kClip)) return each(values, [=](float x) { return smaller(larger(x, a), b); });
    if (is(kSilu)) return each(values, [=](float x) { return x * sigmoid(x, a); });
    if (is(kHardSwish)) return each(values, [=](float x) { return x * saturated(a * x + b); });
    if (is(kLeakyRelu)) return each(values, [=](float x) { return x < 0.f ? a * x : x; });
    if (is(kGelu)) return each(values, [=](float x) { return x * normal_share<T>(a * x); });
  }

  // Of a SiLU or a hard swish, whose factor goes through `change`.
  template <int Count, class Change>
  CONVPACK_PORTABLE void apply_gate(float (&values)[Count], const Change& change) const {
    const float a = alpha_, b = beta_;
    if (is(kSilu)) return each(values, [&](float x) { return x * change(sigmoid(x * a)); });
    each(values, [&](float x) { return x * change(saturated(a * x + b)); });
  }

  static CONVPACK_PORTABLE float sigmoid(float x, float factor = 1) {
#ifdef __CUDA_ARCH__
    // __expf and __fdividef add steps for subnormal values, which cannot matter beside the 1.
    float y = -1.44269504f * factor * x;
    asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
    return y;
#else
    return 1.f / (1.f + std::exp(-(factor * x)));
#endif
  }

  // (1 + erf(x)) / 2, in half of erff's instructions. The polynomial is a minimax fit to the
  // logarithm of the tail, which it gives within 2.1e-8. For a result in 16 bits, a shorter one
  // gives GELU within 1e-6.
  template <class T = float>
  static CONVPACK_PORTABLE float normal_share(float x) {
#ifdef __CUDA_ARCH__
    const float t = fabsf(x);
    float tail;
    if constexpr (kIsHalf<T>) {
      tail = ((-2.86824168e-3f * t + 2.92662486e-2f) * t - 0.148198414f) * t - 0.918774116f;
      tail = tail * t - 1.6278408f;
    } else {
      tail = ((-2.51186175e-5f * t + 2.92125449e-4f) * t - 1.03595352e-3f) * t - 1.44264800e-3f;
      tail =
          (((tail * t + 2.87723523e-2f) * t - 0.148687616f) * t - 0.918379426f) * t - 1.62791073f;
    }
    tail = tail * t - 1.f;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(tail));
    return x < 0.f ? tail : 1.f - tail;
#else
    return 0.5f * std::erfc(-x);
#endif
  }

  // tanh(softplus(x)) is a ratio of polynomials in exp(x), and 1 in fp32 from 10 on.
  static CONVPACK_PORTABLE float mish(float x) {
    const float e = exp(fminf(x, 20.f)), n = e * (e + 2.f);
#ifdef __CUDA_ARCH__
    return x * __fdividef(n, n + 2.f);
#else
    return x * (n / (n + 2.f));
#endif
  }

  // The nearest number with 4 bits of exponent and 3 of fraction. Only GPUs from sm_89 on have a
  // conversion, so an addend pushes the other bits out, half to even.
  static CONVPACK_PORTABLE float e4m3(float x) {
    x = smaller(larger(x, -448.f), 448.f);
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits &= 0x7f800000;
    float power;
    memcpy(&power, &bits, sizeof power);
    const float addend = fmaxf(power, 1.f / 64) * (kRounder / 8);
    return x + addend - addend;
  }

 private:
  static constexpr int kRounds = 1 << 30;
  static constexpr int kCommon =
      1 << kRelu | 1 << kClip | 1 << kSilu | 1 << kHardSwish | 1 << kLeakyRelu | 1 << kGelu;

  // Comparisons would be gathered into a switch, which costs the GPU a load and an indirect jump.
  CONVPACK_PORTABLE bool is(Kind other) const { return flag_ & 1 << other; }

  template <int Count>
  CONVPACK_PORTABLE void apply_rare(float (&values)[Count]) const {
    const float a = alpha_, b = beta_;
    if (is(kSigmoid)) return each(values, [=](float x) { return sigmoid(x, a); });
    if (is(kHardSigmoid))
      return each(values, [=](float x) { return smaller(larger(a * x + b, 0.f), 1.f); });
    if (is(kMish)) return each(values, [](float x) { return mish(x); });
    if (is(kElu)) return each(values, [=](float x) { return x < 0.f ? a * (exp(x) - 1.f) : x; });
    if (is(kSquaredRelu)) return each(values, [](float x) { return squared(larger(x, 0.f)); });
    if (is(kGeluTanh))
      each(values, [=](float x) { return x * sigmoid(2.f * x * (a + b * x * x)); });
  }

  template <int Count, class Function>
  static CONVPACK_PORTABLE void each(float (&values)[Count], Function function) {
    CONVPACK_UNROLL
    for (int i = 0; i < Count; ++i) values[i] = function(values[i]);
  }

  static CONVPACK_PORTABLE float squared(float x) { return x * x; }

  static CONVPACK_PORTABLE float saturated(float x) {
#ifdef __CUDA_ARCH__
    return __saturatef(x);
#else
    return fminf(fmaxf(x, 0.f), 1.f);
#endif
  }

  static CONVPACK_PORTABLE float exp(float x) {
#ifdef __CUDA_ARCH__
    return __expf(x);
#else
    return std::exp(x);
#endif
  }

  int flag_;
  float alpha_, beta_;
  float grid_ = 1, grid_reciprocal_ = 1;
};

}  // namespace convpack
