// The programs that kernels have compiled in: see problem/epilogue.h for their order.
#pragma once

#include <array>

#include "kernels/plan/graph.h"

namespace convpack::plan {

using Row = std::vector<double>;  // A number for each channel.

// Empty unless the operand is a constant that varies only along that axis.
Row channel_row(const Graph& graph, const steps::Operand& operand, const Shape& shape, int axis);

// A scale and a bias for each channel.
struct Affine {
  explicit Affine(int channels = 0) : scale(channels, 1.0), bias(channels, 0.0) {}

  void append(const Affine& outer);
  bool fits_floats() const;

  Row scale, bias;
};

// A function of one byte: the result is rounded to `from`, and then replaced.
struct Lookup {
  Format from;
  std::array<uint8_t, 256> bytes;  // From the lowest value of the type up.
};

struct Finish {
  Activation compiled() const {
    const Activation own{activation, alpha, beta};
    return float8_scale ? own.in_float8(*float8_scale) : own;
  }

  // No more than a scale, a bias and an activation.
  bool is_plain() const { return residual == kNone && !after && !inner && !lookup; }
  bool is_affine() const {
    return is_plain() && activation == Activation::kIdentity && !float8_scale;
  }

  Affine before;
  std::optional<Format> inner;  // A grid to which the result is rounded before it goes on.
  int residual = kNone;
  Residual place = Residual::kNone;
  Activation::Kind activation = Activation::kIdentity;
  float alpha = 0, beta = 0;
  std::optional<Format> gate;         // The same for the factor of a SiLU or a hard swish.
  std::optional<float> float8_scale;  // Of a rounding that follows the activation, and ends all.
  std::optional<Affine> after;
  bool after_is_slopes = false;
  std::optional<Lookup> lookup;
};

// The step's whole program, applied to `source` after `start`, if it has that form. `source` is a
// tensor, or kNone for the core's result, and has its channels along `axis`. `start` stands for
// the first `done` instructions too.
std::optional<Finish> match_finish(const Graph& graph, int step, int source, int axis, Affine start,
                                   size_t done = 0);

// The tensor that a map's first instruction works on, if it has the map's shape.
int source_of_map(const Graph& graph, int step);

}  // namespace convpack::plan
