#pragma once

#include "kernels/operators/opset1/inner_layer_attributes.h"
#include "kernels/problem/epilogue.h"
#include "kernels/problem/requantizing.h"

namespace convpack {

// The values that an integer tensor stands for.
class GridAttributes {
 public:
  GridAttributes(const char* scale, const char* zero_point)
      : scale_{scale}, zero_point_{zero_point} {}

  void visit(AttributeVisitor& visit) { visit_each(visit, scale_, zero_point_); }
  void check() const;

  float scale() const { return scale_.value; }
  int zero_point(DataType type) const {
    return checked(zero_point_, lowest_of(type), highest_of(type));
  }
  GridImage bind(const Image& image, DataType type) const {
    return {image, type, scale(), float(zero_point(type))};
  }

 private:
  FloatAttribute scale_;
  IntAttribute zero_point_;
};

// The epilogue of a convolution on integers.
class RequantizationAttributes {
 public:
  void visit(AttributeVisitor& visit);

  // Checks the attributes, and appends the table, the bias and the residual to `signature`.
  void check(int spatial_rank, int64_t filters, int64_t bias_rows, ImageSignature& signature);

  Epilogue bind(const Operands& operands) const;

 private:
  ActivationAttributes activation_attributes_{"activation", "alpha", "beta"};
  IntAttribute x_zero_point_{"x_zero_point"}, inner_min_{"inner_min"}, inner_max_{"inner_max"};
  FloatAttribute inner_scale_{"inner_scale"};
  StringAttribute residual_{"residual"}, residual_layout_{"residual_layout"};
  GridAttributes residual_grid_{"residual_scale", "residual_zero_point"},
      y_grid_{"y_scale", "y_zero_point"};

  Activation activation_;
};

}  // namespace convpack
