// The last step of every fused kernel: from fp32 sums to stored results.
#pragma once

#include <cstring>

#include "kernels/problem/activation.h"
#include "kernels/problem/image.h"
#include "kernels/problem/requantization.h"

namespace convpack {

enum class Residual { kNone, kBefore, kAfter };

// How a thread reaches `Width` channels of a pixel: in one aligned run...
template <int Width>
struct VectorAccess {
  static constexpr int kWidth = Width;

  template <class T>
  CONVPACK_PORTABLE Run<T, Width> load(const T* source, int) const {
    return Run<T, Width>::load(source);
  }

  template <class T>
  CONVPACK_PORTABLE void store(T* target, int, const Run<T, Width>& run) const {
    run.store(target);
  }
};

// ...or one by one, at any stride, where only the first `count` exist.
template <int Width>
struct StridedAccess {
  static constexpr int kWidth = Width;
  int count;

  template <class T>
  CONVPACK_PORTABLE Run<T, Width> load(const T* source, int stride) const {
    Run<T, Width> run;
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) run.element[i] = source[i < count ? i * stride : 0];
    return run;
  }

  template <class T>
  CONVPACK_PORTABLE void store(T* target, int stride, const Run<T, Width>& run) const {
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) {
      if (i < count) target[i * stride] = run.element[i];
    }
  }
};

// Of one channel of kPatchRows results in a row: their mean, and their squared distances from it.
struct alignas(8) Moments {
  float mean, spread;
};

constexpr int kPatchRows = 16;

template <class T>
using FinishedSum = std::conditional_t<kIsShort<T>, float, SumOf<T>>;

struct Epilogue {
  Image y;
  Image residual;
  const float* table = nullptr;  // Rows of y.c: scale, bias, then those of the post-affine.
  Activation activation;
  Residual residual_place = Residual::kNone;
  bool post_affine = false;
  Requantization bytes;              // For an integer type.
  float residual_factor = 1;         // For a float type.
  Moments* patch_moments = nullptr;  // See cuda::emits_moments.
  float post_limit = INFINITY;  // The post-affine scales only values up to this. A PRelu's is 0.

  CONVPACK_PORTABLE float post(float value, float scale, float bias) const {
    return value * (value > post_limit ? 1.f : scale) + bias;
  }

  // Whether it is no more than a scale, a bias and a ReLU, as in most layers of a quantized model.
  bool is_lean() const {
    return residual_place == Residual::kNone && !post_affine && bytes.inner_scale == 0 &&
           activation.is_lean();
  }

  bool allows_vectors(DataType type) const {
    return y.has_runs_of(run_bytes(type), type) && is_aligned(table, kVectorBytes) &&
           is_aligned(bytes.bias, kVectorBytes) &&
           (residual_place == Residual::kNone || residual.has_runs_of(run_bytes(type), type));
  }

  // `sums` holds the same channels of several pixels, of which some may not exist.
  // Several at once keep their residual loads in flight together. Sums of 16-bit integers come as
  // floats, with their integer bias.
  template <class T, class Access, int Pixels>
  CONVPACK_PORTABLE void finish(const FinishedSum<T> (&sums)[Pixels * Access::kWidth],
                                const Pixel (&pixels)[Pixels], const bool (&exists)[Pixels],
                                int channel, Access access) const {
    constexpr int kWidth = Access::kWidth;
    Run<T, kWidth> addends[Pixels] = {};
    if (residual_place != Residual::kNone) {
      CONVPACK_UNROLL
      for (int p = 0; p < Pixels; ++p) {
        const Pixel pixel = exists[p] ? pixels[p] : Pixel{};
        addends[p] = access.load(residual.at<const T>(pixel, channel), residual.stride_c);
      }
    }
    float values[Pixels * kWidth];
    scale(values, sums, channel, access);
    if constexpr (kIsShort<T>) bytes.round_inner(values);
    if (residual_place == Residual::kBefore) add(values, addends);
    activate<T>(values, channel, access);
    if (residual_place == Residual::kAfter) add(values, addends);
    CONVPACK_UNROLL
    for (int p = 0; p < Pixels; ++p) {
      if (exists[p]) {
        access.store(y.at<T>(pixels[p], channel), y.stride_c,
                     rounded<T, kWidth>(values + p * kWidth));
      }
    }
  }

  template <class T, int Width>
  CONVPACK_PORTABLE void finish(const FinishedSum<T> (&values)[Width], Pixel pixel,
                                int channel) const {
    const Pixel pixels[] = {pixel};
    finish<T>(values, pixels, {true}, channel, VectorAccess<Width>{});
  }

  // For adjacent pixels of a row, which have their scale and bias already. The first one exists.
  template <class T, int Width, int Count>
  CONVPACK_PORTABLE void finish_strip(float (&values)[Count], Pixel first, int channel) const {
    const int pixels = y.w - first.w;
    const auto add_residual = [&] {
      const T* source = residual.at<const T>(first, channel);
      Run<T, Width> addends[Count / Width];
      CONVPACK_UNROLL
      for (int p = 0; p < Count / Width; ++p) {
        addends[p] = Run<T, Width>::load_or_zero(source + p * residual.stride_w, p < pixels);
      }
      add(values, addends);
    };
    if constexpr (kIsByte<T>) bytes.round_inner(values);
    if (residual_place == Residual::kBefore) add_residual();
    activate<T>(values, channel, VectorAccess<Width>{});
    if (residual_place == Residual::kAfter) add_residual();
    T* target = y.at<T>(first, channel);
    CONVPACK_UNROLL
    for (int p = 0; p < Count / Width; ++p, target += y.stride_w)
      rounded<T, Width>(values + p * Width).store_if(p < pixels, target);
  }

  template <int Count>
  CONVPACK_PORTABLE void activate_with_rounded_gate(float (&values)[Count]) const {
    if (bytes.gate_scale == 0) return activation.apply(values);
    activation.apply_gate(values, [&](float gate) { return bytes.rounded_gate(gate); });
  }

  // The arithmetic alone, where there is no residual.
  template <class T, class Sum, int Count, class Access>
  CONVPACK_PORTABLE void transform(float (&values)[Count], const Sum (&sums)[Count], int channel,
                                   Access access) const {
    scale(values, sums, channel, access);
    activate<T>(values, channel, access);
  }

  template <class T, int Width>
  CONVPACK_PORTABLE Run<T, Width> rounded(const float* values) const {
    if constexpr (kIsByte<T>) {
      float own[Width];
      uint32_t words[(Width + 3) / 4];
      CONVPACK_UNROLL
      for (int i = 0; i < Width; ++i) own[i] = values[i];
      bytes.pack(words, own);
      Run<T, Width> run;
      memcpy(&run, words, Width);
      return run;
    } else if constexpr (kIsShort<T>) {
      Run<T, Width> run;
      CONVPACK_UNROLL
      for (int i = 0; i < Width; ++i) run.element[i] = bytes.rounded<T>(values[i]);
      return run;
    } else {
      return Run<T, Width>::rounded(values);
    }
  }

 private:
  template <int Count, class Access>
  CONVPACK_PORTABLE void scale(float (&values)[Count], const float (&sums)[Count], int channel,
                               Access access) const {
    CONVPACK_UNROLL
    for (int i = 0; i < Count; ++i) values[i] = sums[i];
    affine(values, table + channel, access);
  }

  template <int Count, class Access>
  CONVPACK_PORTABLE void scale(float (&values)[Count], const int (&sums)[Count], int channel,
                               Access access) const {
    const auto biases = access.load(bytes.bias + channel, 1);
    CONVPACK_UNROLL
    for (int i = 0; i < Count; ++i) values[i] = biased(sums[i], biases.element[i % Access::kWidth]);
    affine(values, table + channel, access);
    bytes.round_inner(values);
  }

  template <class T, int Count, class Access>
  CONVPACK_PORTABLE void activate(float (&values)[Count], int channel, Access access) const {
    if constexpr (kIsShort<T>) return activate_with_rounded_gate(values);
    activation.apply<T>(values);
    if (!post_affine) return;
    const float* row = table + 2 * y.c + channel;
    const auto scale = access.load(row, 1), bias = access.load(row + y.c, 1);
    CONVPACK_UNROLL
    for (int i = 0; i < Count; ++i)
      values[i] = post(values[i], scale[i % Access::kWidth], bias[i % Access::kWidth]);
  }

  template <int Count, class Access>
  CONVPACK_PORTABLE void affine(float (&values)[Count], const float* row, Access access) const {
    const auto scale = access.load(row, 1), bias = access.load(row + y.c, 1);
    CONVPACK_UNROLL
    for (int i = 0; i < Count; ++i) {
      values[i] = values[i] * scale[i % Access::kWidth] + bias[i % Access::kWidth];
    }
  }

  template <class T, int Width, int Pixels>
  CONVPACK_PORTABLE void add(float (&values)[Pixels * Width],
                             const Run<T, Width> (&addends)[Pixels]) const {
    CONVPACK_UNROLL
    for (int i = 0; i < Pixels * Width; ++i) {
      if constexpr (kIsByte<T>) {
        values[i] += bytes.addend(uint8_t(addends[i / Width].element[i % Width]), 0);
      } else if constexpr (kIsShort<T>) {
        values[i] += bytes.addend(addends[i / Width].element[i % Width]);
      } else {
        values[i] += residual_factor * addends[i / Width][i % Width];
      }
    }
  }
};

}  // namespace convpack
