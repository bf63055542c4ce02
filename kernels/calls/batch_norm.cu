// Batch norm in training, with the activation after it. The gradient works the activation's input
// out again from x, so the forward pass keeps nothing but the statistics.
#include "kernels/calls/arrange.h"
#include "kernels/calls/calls.h"
#include "kernels/calls/statistics.cuh"

namespace convpack::calls {
namespace {

struct NormProblem {
  Norm norm;
  const void* x;
  void* output;
  const void *dgamma, *dbeta;
  int count;
};

template <class T, int Width>
struct Normalizer {
  using Real = RealOf<T>;
  using Values = Real[Width];

  CONVPACK_PORTABLE Normalizer(const NormProblem& problem, Start start) : gate(problem.norm.gate) {
    const Norm& norm = problem.norm;
    const auto read = [&](Values& values, const Array& array) {
      load_any(values, array.type, array.data, start.channel * array.stride_c,
               start.channel_step * array.stride_c);
    };
    read(scale, norm.gamma), read(beta, norm.beta);
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) {
      mean[i] = static_cast<const Real*>(norm.mean)[start.channel_of(i)];
      inverse[i] = 1 / sqrt(static_cast<const Real*>(norm.variance)[start.channel_of(i)] +
                            Real(norm.epsilon));
      scale[i] *= inverse[i];
    }
  }

  CONVPACK_PORTABLE Real centred(const Run<T, Width>& x, int i) const {
    return Real(x.element[i]) - mean[i];
  }

  // Replaces each value by `function(value, the activation's input)`.
  template <class Function>
  CONVPACK_PORTABLE void map(Values& values, const Run<T, Width>& x, Function function) const {
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i)
      values[i] = function(values[i], centred(x, i) * scale[i] + beta[i]);
  }

  CONVPACK_PORTABLE void gradients(Values& values, const Run<T, Width> (&x_and_dy)[2]) const {
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) values[i] = Real(x_and_dy[1].element[i]);
    if (gate == Norm::kRelu)
      map(values, x_and_dy[0], [](Real dy, Real z) { return z <= 0 ? 0 : dy; });
    if (gate == Norm::kHardSwish)
      map(values, x_and_dy[0], [](Real dy, Real z) {
        return z <= -3 ? 0 : z < 3 ? dy * (z * Real(1. / 3) + Real(0.5)) : dy;
      });
  }

  static CONVPACK_PORTABLE void store(const Values& values, void* output, int offset) {
    Run<T, Width> run;
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) run.element[i] = static_cast<T>(values[i]);
    run.store(static_cast<T*>(output) + offset);
  }

  Values mean, inverse, scale, beta;
  Norm::Gate gate;
};

template <class T, int Width>
struct Forward : Normalizer<T, Width> {
  using Real = RealOf<T>;
  static constexpr int kInputs = 1;
  static constexpr bool kSums = false;

  CONVPACK_PORTABLE Forward(const NormProblem& problem, Start start)
      : Normalizer<T, Width>(problem, start), y(problem.output) {}

  CONVPACK_PORTABLE void take(const Run<T, Width> (&x)[1], int offset) const {
    Real values[Width] = {};
    if (this->gate == Norm::kIdentity) {
      this->map(values, x[0], [](Real, Real z) { return z; });
    } else if (this->gate == Norm::kRelu) {
      this->map(values, x[0], [](Real, Real z) { return z < 0 ? 0 : z; });
    } else {
      this->map(values, x[0], [](Real, Real z) {
        return z * fmin(fmax(z * Real(1. / 6) + Real(0.5), Real(0)), Real(1));
      });
    }
    this->store(values, y, offset);
  }

  void* y;
};

template <class T, int Width>
struct ParameterGradients : Normalizer<T, Width> {
  using Real = RealOf<T>;
  static constexpr int kInputs = 2;
  static constexpr bool kSums = true;

  using Normalizer<T, Width>::Normalizer;

  CONVPACK_PORTABLE void take(const Run<T, Width> (&x_and_dy)[2], int) {
    Real values[Width];
    this->gradients(values, x_and_dy);
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i)
      dbeta[i] += values[i], dgamma[i] += values[i] * this->centred(x_and_dy[0], i);
  }

  CONVPACK_PORTABLE double total(int which, int i) const {
    return which == 0 ? dgamma[i] * this->inverse[i] : dbeta[i];
  }

  Real dgamma[Width] = {}, dbeta[Width] = {};
};

template <class T, int Width>
struct InputGradient : Normalizer<T, Width> {
  using Real = RealOf<T>;
  static constexpr int kInputs = 2;
  static constexpr bool kSums = false;

  CONVPACK_PORTABLE InputGradient(const NormProblem& problem, Start start)
      : Normalizer<T, Width>(problem, start), dx(problem.output) {
    const Real share = Real(1) / problem.count;
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i) {
      slope[i] =
          static_cast<const Real*>(problem.dgamma)[start.channel_of(i)] * this->inverse[i] * share;
      level[i] = static_cast<const Real*>(problem.dbeta)[start.channel_of(i)] * share;
    }
  }

  CONVPACK_PORTABLE void take(const Run<T, Width> (&x_and_dy)[2], int offset) const {
    Real values[Width];
    this->gradients(values, x_and_dy);
    CONVPACK_UNROLL
    for (int i = 0; i < Width; ++i)
      values[i] =
          this->scale[i] * (values[i] - level[i] - slope[i] * this->centred(x_and_dy[0], i));
    this->store(values, dx, offset);
  }

  Real slope[Width], level[Width];
  void* dx;
};

DataType statistics_type(const Array& x) {
  return x.type == DataType::kFloat64 ? x.type : DataType::kFloat32;
}

Array room_like(Context& context, const Array& array, const Array& like) {
  return has_same_layout(array, like) ? array : scratch_like(context, like);
}

}  // namespace

void batch_norm(Context& context, const Norm& norm, const Array& given, const double* sums,
                const Array& y) {
  const Array x = made_dense(context, given), room = room_like(context, y, x);
  const NormProblem problem{norm, x.data, room.data};
  const ChannelTotals totals{x.c, statistics_type(x), norm.mean, norm.variance, x.voxels()};
  if (sums != nullptr) add_splits(context, {const_cast<double*>(sums), 1}, totals);
  with_real_type(x.type, [&](auto element) {
    using T = decltype(element);
    with_walk<T>(context, x, {x.data, room.data}, [&](const Walk& walk, auto width) {
      if (sums == nullptr)
        return walk_twice<MomentSums, Forward, T, width()>(context, walk, problem, totals);
      walk_once<Forward, T, width()>(context, walk, problem);
    });
  });
  copy(context, room, y);
}

void batch_norm_gradient(Context& context, const Norm& norm, const Array& given, const Array& dy,
                         const Array& dx, void* dgamma, void* dbeta) {
  const Array x = made_dense(context, given), incoming = room_like(context, dy, x),
              room = room_like(context, dx, x);
  copy(context, dy, incoming);
  const NormProblem problem{norm, x.data, room.data, dgamma, dbeta, x.voxels()};
  with_real_type(x.type, [&](auto element) {
    using T = decltype(element);
    with_walk<T>(context, x, {x.data, incoming.data, room.data}, [&](const Walk& walk, auto width) {
      walk_twice<ParameterGradients, InputGradient, T, width()>(
          context, walk, problem, {x.c, statistics_type(x), dgamma, dbeta});
    });
  });
  copy(context, room, dx);
}

}  // namespace convpack::calls
