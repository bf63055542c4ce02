// Batch norm in training, with the activation after it. The gradient works the activation's input
// out again from x, so the forward pass keeps nothing but the statistics.
#include "kernels/direct/arrange.h"
#include "kernels/direct/calls.h"
#include "kernels/direct/statistics.cuh"

namespace convpack::direct {
namespace {

struct NormProblem {
  Norm norm;
  const void* x;
  void* output;
  double share;  // Of one value in its channel.
};

template <Norm::Gate Which>
struct Gate {
  template <class Real>
  static CONVPACK_PORTABLE Real value(Real z) {
    if constexpr (Which == Norm::kIdentity) return z;
    if constexpr (Which == Norm::kRelu) return z < 0 ? 0 : z;
    if constexpr (Which == Norm::kHardSwish)
      return z * fmin(fmax(z * Real(1. / 6) + Real(0.5), Real(0)), Real(1));
  }

  template <class Real>
  static CONVPACK_PORTABLE Real gradient(Real z, Real dy) {
    if constexpr (Which == Norm::kIdentity) return dy;
    if constexpr (Which == Norm::kRelu) return z <= 0 ? 0 : dy;
    if constexpr (Which == Norm::kHardSwish)
      return z <= -3 ? 0 : z < 3 ? dy * (z * Real(1. / 3) + Real(0.5)) : dy;
  }
};

// The GPU's division and root each branch, which keeps a thread's channels from overlapping.
template <class Real>
CONVPACK_PORTABLE Real inverse_root(Real value) {
#ifdef __CUDA_ARCH__
  return rsqrt(value);
#else
  return 1 / std::sqrt(value);
#endif
}

template <class Kind>
struct Normalizer {
  using T = typename Kind::Element;
  using Real = RealOf<T>;
  static constexpr int kWidth = Kind::kWidth, kChannels = Kind::kChannels;

  CONVPACK_PORTABLE Normalizer(const NormProblem& problem, Start start) : problem(problem) {
    const auto read = [&](Real(&values)[kChannels], const Array& array) {
      load_any(values, array.type, array.data, start.channel * array.stride_c, array.stride_c);
    };
    read(scale, problem.norm.gamma), read(beta, problem.norm.beta);
  }

  CONVPACK_PORTABLE void use_statistics(const Real* means, const Real* variances) {
    CONVPACK_UNROLL
    for (int i = 0; i < kChannels; ++i) {
      mean[i] = means[i];
      inverse[i] = inverse_root(variances[i] + Real(problem.norm.epsilon));
      scale[i] *= inverse[i];
    }
  }

  // Calls `function(gate)` with a constant, so that no run has to branch.
  template <class Function>
  CONVPACK_PORTABLE void with_gate(const Function& function) const {
    if (problem.norm.gate == Norm::kIdentity) return function(Gate<Norm::kIdentity>{});
    if (problem.norm.gate == Norm::kRelu) return function(Gate<Norm::kRelu>{});
    function(Gate<Norm::kHardSwish>{});
  }

  CONVPACK_PORTABLE Real centred(const Run<T, kWidth>& x, int i) const {
    return Real(x.element[i]) - mean[i % kChannels];
  }

  CONVPACK_PORTABLE Real gate_input(const Run<T, kWidth>& x, int i) const {
    return centred(x, i) * scale[i % kChannels] + beta[i % kChannels];
  }

  // The run of `element(i)`.
  template <class Function>
  CONVPACK_PORTABLE void store(unsigned offset, const Function& element) const {
    Run<T, kWidth> run;
    CONVPACK_UNROLL
    for (int i = 0; i < kWidth; ++i) run.element[i] = static_cast<T>(element(i));
    run.store(static_cast<T*>(problem.output) + offset);
  }

  const NormProblem& problem;
  Real mean[kChannels], inverse[kChannels], scale[kChannels], beta[kChannels];
};

template <class Kind>
struct Forward : MomentSums<Kind> {
  using Real = RealOf<typename Kind::Element>;

  CONVPACK_PORTABLE Forward(const NormProblem& problem, Start start)
      : MomentSums<Kind>(problem, start), norm(problem, start) {}

  CONVPACK_PORTABLE void adopt(const Real* means, const Real* variances) {
    norm.use_statistics(means, variances);
  }

  template <class Items>
  CONVPACK_PORTABLE void write(const Items& items) const {
    norm.with_gate([&](auto gate) {
      items.for_each([&](const auto& x, unsigned offset) {
        norm.store(offset, [&](int i) { return gate.value(norm.gate_input(x[0], i)); });
      });
    });
  }

  Normalizer<Kind> norm;
};

// Sums the gradients of gamma and beta, and writes that of x. Its inputs are x and dy.
template <class Kind>
struct Backward {
  using Real = RealOf<typename Kind::Element>;
  static constexpr int kInputs = 2, kWidth = Kind::kWidth, kChannels = Kind::kChannels;

  CONVPACK_PORTABLE Backward(const NormProblem& problem, Start start) : norm(problem, start) {
    norm.use_statistics(static_cast<const Real*>(problem.norm.mean) + start.channel,
                        static_cast<const Real*>(problem.norm.variance) + start.channel);
  }

  template <class Items>
  CONVPACK_PORTABLE void add(const Items& items) {
    norm.with_gate([&](auto gate) {
      items.for_each([&](const auto& runs, unsigned) {
        CONVPACK_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          const Real dz = incoming(gate, runs, i);
          dbeta[i] += dz, dgamma[i] += dz * norm.centred(runs[0], i);
        }
      });
    });
  }

  CONVPACK_PORTABLE double2 totals(int channel) const {
    return {Kind::total(dgamma, channel) * norm.inverse[channel], Kind::total(dbeta, channel)};
  }

  CONVPACK_PORTABLE void adopt(const Real* dgammas, const Real* dbetas) {
    const Real share = norm.problem.share;
    CONVPACK_UNROLL
    for (int i = 0; i < kChannels; ++i)
      slope[i] = dgammas[i] * norm.inverse[i] * share, level[i] = dbetas[i] * share;
  }

  template <class Items>
  CONVPACK_PORTABLE void write(const Items& items) const {
    norm.with_gate([&](auto gate) {
      items.for_each([&](const auto& runs, unsigned offset) {
        norm.store(offset, [&](int i) {
          const int c = i % kChannels;
          return norm.scale[c] *
                 (incoming(gate, runs, i) - level[c] - slope[c] * norm.centred(runs[0], i));
        });
      });
    });
  }

  template <class Gate>
  CONVPACK_PORTABLE Real incoming(Gate gate, const typename Kind::Values (&runs)[2], int i) const {
    return gate.gradient(norm.gate_input(runs[0], i), Real(runs[1].element[i]));
  }

  Normalizer<Kind> norm;
  Real dgamma[kWidth] = {}, dbeta[kWidth] = {}, slope[kChannels], level[kChannels];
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
  const NormProblem problem{norm, x.data, room.data, 1.0 / x.voxels()};
  const ChannelTotals totals{x.c, statistics_type(x), norm.mean, norm.variance, x.voxels()};
  if (sums != nullptr) add_splits(context, {const_cast<double*>(sums), 1}, totals);
  with_real_type(x.type, [&](auto element) {
    using T = decltype(element);
    with_walk<T>(context, x, {x.data, room.data}, [&](const Walk& walk, auto kind) {
      if (sums == nullptr) return walk_twice<Forward>(context, walk, kind, problem, totals);
      walk_once<Pass::kWrite, Forward>(context, walk, kind, problem, totals);
    });
  });
  copy(context, room, y);
}

void batch_norm_gradient(Context& context, const Norm& norm, const Array& given, const Array& dy,
                         const Array& dx, void* dgamma, void* dbeta) {
  const Array x = made_dense(context, given), incoming = room_like(context, dy, x),
              room = room_like(context, dx, x);
  copy(context, dy, incoming);
  const NormProblem problem{norm, x.data, room.data, 1.0 / x.voxels()};
  with_real_type(x.type, [&](auto element) {
    using T = decltype(element);
    with_walk<T>(context, x, {x.data, incoming.data, room.data}, [&](const Walk& walk, auto kind) {
      walk_twice<Backward>(context, walk, kind, problem, {x.c, statistics_type(x), dgamma, dbeta});
    });
  });
  copy(context, room, dx);
}

}  // namespace convpack::direct
