// What convpack.ops calls. The Python package has checked every argument. Weights are volumes of
// [filters, channels of a group, taps...], and a window is always that of the forward direction.
#pragma once

#include "kernels/direct/array.h"
#include "kernels/direct/context.h"
#include "kernels/problem/epilogue.h"
#include "kernels/problem/pooling.h"
#include "kernels/problem/shift.h"

namespace convpack::direct {

struct Layer {
  VolumeWindow window;
  int groups = 1;
  const Variation* shift = nullptr;  // A ShiftMap. Then the window has only its strides.
};

// Where `sums` is set, it gets the sum of each channel of the result, and then those of its
// squares.
void convolve(Context& context, const Layer& layer, const Array& x, const Array& weights,
              const Array& bias, const Result& y, double* sums);
void input_gradient(Context& context, const Layer& layer, const Array& dy, const Array& weights,
                    const Result& dx, double* sums);
void weight_gradient(Context& context, const Layer& layer, const Array& x, const Array& dy,
                     const Result& dw);

void shift_convolve(Context& context, const Layer& layer, const Array& x, const Array& weights,
                    const Array& bias, const Array& y);
void shift_input_gradient(Context& context, const Layer& layer, const Array& dy,
                          const Array& weights, const Array& dx);
void shift_weight_gradient(Context& context, const Layer& layer, const Array& x, const Array& dy,
                           const Result& dw);

void channel_sums(Context& context, const Array& x, double* sums);

// Of an image of `pixels` by `channels`, from what a convolution's epilogue left.
void channel_sums(Context& context, const Moments* patches, int pixels, int channels, double* sums);

// Mean and variance are fp32, or fp64 for such an x; and so are the gradients of gamma and beta.
struct Norm {
  enum Gate { kIdentity, kRelu, kHardSwish };

  Array gamma, beta;
  void *mean, *variance;
  Gate gate;
  double epsilon;
};

// Given `sums`, it does not read x for its statistics.
void batch_norm(Context& context, const Norm& norm, const Array& x, const double* sums,
                const Array& y);
void batch_norm_gradient(Context& context, const Norm& norm, const Array& x, const Array& dy,
                         const Array& dx, void* dgamma, void* dbeta);

// An epilogue's table of `rows`, with the normalization of x folded into the first two.
const float* with_statistics(Context& context, const Array& x, const float* table, int rows,
                             float epsilon);

struct Pool {
  VolumeWindow window;
  Reduction reduction;
  bool count_padding;
};

void pool(Context& context, const Pool& pool, const Array& x, const Result& y);
void pool_gradient(Context& context, const Pool& pool, const Array& x, const Array& dy,
                   const Result& dx);

void scale_and_add(Context& context, const Array& x, const Result& y);

struct Indices {
  CONVPACK_PORTABLE int64_t operator[](int i) const {
    return bytes == 8 ? static_cast<const int64_t*>(data)[i] : static_cast<const int*>(data)[i];
  }

  const void* data;
  int bytes;
};

// A row of a table, or of what is looked up, is one image of one pixel.
void look_up(Context& context, const Array& table, Indices indices, const Result& y);
void lookup_gradient(Context& context, const Array& dy, Indices indices, const Result& table);

}  // namespace convpack::direct
