// Brings weights from ONNX's layout to the kernels', and builds their tables.
#pragma once

#include "kernels/plan/layers.h"

namespace convpack::plan {

// Some of a product's weights, as a kernel meets them.
struct Filters {
  int step;
  DataType type;  // Of x.
  ChannelOrder channels, filters;
  int groups = 1;         // Each may join several of the step's own, with zeros between them.
  std::vector<int> taps;  // In the order of the kernel's window. kNone stands for zeros.
  bool has_taps_inside = false;  // Then a row runs over the channels, and in each over the taps.
  std::vector<Addend> addends;   // If there are any, they replace the step's own weights.
};

std::vector<int> all_taps(const steps::Product& product);

class Packer {
 public:
  explicit Packer(const Graph& graph) : graph_(graph) {}

  // Depthwise weights are [taps, filters]. All others are [filters, taps * channels of a group],
  // with each row padded as Convolution::padded_depth says. A second part continues the rows.
  const void* weights(const Filters& first, const Filters* second = nullptr) const;

  // See Requantization. Null if they would be too many.
  const void* split_weights(const Filters& filters) const;

  // The weights of a 1x1 layer in 16 bits, and the table of its finish, with the norm in them.
  std::pair<const void*, const float*> after_norm(const Filters& filters, const FoldedNorm& norm,
                                                  const Finish& finish) const;

  // Takes the share of x's zero point out of each sum: int32, or int64 for 16 bits.
  const int* integer_bias(const Filters& filters, int zero_point) const;

  // See Requantization. Null if there is no need, or the table would be large.
  const int* edge_biases(const Filters& filters, const Window& window, int zero_point) const;

  // The scales and the biases of each, with zeros for padding.
  const float* table(std::initializer_list<const Affine*> rows, const ChannelOrder& order,
                     double divisor = 1) const;

  const uint8_t* lookup(const Lookup& lookup) const;

  // Whether that float type holds all of a constant's values.
  bool is_exact_in(DataType type, int step) const;

  // A constant in that float type, whose rows of `length` elements get zeros up to `width`.
  const void* padded_rows(int step, DataType type, int64_t length, int64_t width) const;

  // A step's constant as it is.
  const void* plain(int step, const void* data, int64_t bytes) const;

 private:
  const Graph& graph_;
};

}  // namespace convpack::plan
