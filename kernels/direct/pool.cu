// Pooling in up to three dimensions, and its gradient. An input gathers its gradient from the
// windows that hold it, so there are no atomics.
#include "kernels/direct/describe.h"
#include "kernels/direct/each_element.cuh"
#include "kernels/families/kernels.h"

namespace convpack::direct {
namespace {

struct Span {
  CONVPACK_PORTABLE int size() const { return end - first; }

  int first, end;
};

// The inputs of one output.
CONVPACK_PORTABLE Span inputs_of(const WindowAxis& axis, int output, int size) {
  const int origin = axis.origin(output);
  return {origin > 0 ? origin : 0, origin + axis.size < size ? origin + axis.size : size};
}

// The outputs of one input.
CONVPACK_PORTABLE Span outputs_of(const WindowAxis& axis, int input, int size) {
  const int padded = input + axis.pad_before, end = padded / axis.stride + 1;
  return {padded < axis.size ? 0 : (padded - axis.size) / axis.stride + 1, end < size ? end : size};
}

struct Box {
  template <class Function>
  CONVPACK_PORTABLE void for_each(int n, const Function& function) const {
    for (int plane = d.first; plane < d.end; ++plane) {
      for (int row = h.first; row < h.end; ++row) {
        for (int column = w.first; column < w.end; ++column) function(Voxel{n, plane, row, column});
      }
    }
  }

  Span d, h, w;
};

template <class T>
struct Windows {
  using Real = std::conditional_t<std::is_integral_v<T>, double, RealOf<T>>;

  struct Largest {
    Real value;
    Voxel at;
  };

  static CONVPACK_PORTABLE Real read(const Array& array, Voxel voxel, int channel) {
    return Real(static_cast<const T*>(array.data)[array.offset_of(voxel, channel)]);
  }

  CONVPACK_PORTABLE Box inputs(Voxel output) const {
    const auto& [d, h, w] = pool.window;
    return {inputs_of(d, output.d, x.d), inputs_of(h, output.h, x.h), inputs_of(w, output.w, x.w)};
  }

  CONVPACK_PORTABLE Real count(const Box& box) const {
    const auto& [d, h, w] = pool.window;
    return pool.count_padding ? Real(d.size) * h.size * w.size
                              : Real(box.d.size()) * box.h.size() * box.w.size();
  }

  // The first of equals, or the last NaN.
  CONVPACK_PORTABLE Largest largest(Voxel output, int channel) const {
    const Box box = inputs(output);
    Largest best{-INFINITY, {output.n, box.d.first, box.h.first, box.w.first}};
    box.for_each(output.n, [&](Voxel input) {
      const Real value = read(x, input, channel);
      if (value > best.value || value != value) best = {value, input};
    });
    return best;
  }

  Pool pool;
  Array x;
  Result result;
};

template <class T>
struct Pooled : Windows<T> {
  CONVPACK_PORTABLE void operator()(Voxel output, int channel) const {
    if (this->pool.reduction == Reduction::kMax)
      return this->result.store_one(output, channel, this->largest(output, channel).value);
    const Box box = this->inputs(output);
    typename Windows<T>::Real sum = 0;
    box.for_each(output.n, [&](Voxel input) { sum += this->read(this->x, input, channel); });
    this->result.store_one(output, channel, sum / this->count(box));
  }
};

template <class T>
struct PoolGradient : Windows<T> {
  CONVPACK_PORTABLE void operator()(Voxel input, int channel) const {
    const auto& [d, h, w] = this->pool.window;
    const Box outputs{outputs_of(d, input.d, dy.d), outputs_of(h, input.h, dy.h),
                      outputs_of(w, input.w, dy.w)};
    typename Windows<T>::Real sum = 0;
    outputs.for_each(input.n, [&](Voxel output) {
      if (this->pool.reduction == Reduction::kAverage) {
        sum += this->read(dy, output, channel) / this->count(this->inputs(output));
        return;
      }
      const Voxel at = this->largest(output, channel).at;
      if (at.d == input.d && at.h == input.h && at.w == input.w)
        sum += this->read(dy, output, channel);
    });
    this->result.store_one(input, channel, sum);
  }

  Array dy;
};

}  // namespace

void pool(Context& context, const Pool& pool, const Array& x, const Result& y) {
  if (is_integer(x.type)) return for_each_element(context, y.y, Pooled<int16_t>{{pool, x, y}});
  if (context.queue && x.n > 0 && x.type != DataType::kFloat64 && is_flat(pool.window, x, y.y)) {
    return cuda::run(
        Pooling{x.type, x, y.y, {pool.window.h, pool.window.w}, pool.reduction, pool.count_padding},
        *context.queue);
  }
  with_real_type(x.type, [&](auto element) {
    for_each_element(context, y.y, Pooled<decltype(element)>{{pool, x, y}});
  });
}

void pool_gradient(Context& context, const Pool& pool, const Array& x, const Array& dy,
                   const Result& dx) {
  with_real_type(x.type, [&](auto element) {
    for_each_element(context, dx.y, PoolGradient<decltype(element)>{{pool, x, dx}, dy});
  });
}

}  // namespace convpack::direct
