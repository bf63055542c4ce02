#pragma once

#include "kernels/operators/opset1/inner_layer_attributes.h"
#include "kernels/problem/epilogue.h"

namespace convpack {

// The attributes and inputs that all operators with an epilogue share.
class EpilogueAttributes {
 public:
  void visit(AttributeVisitor& visit);

  // Checks the attributes, and appends the table and the residual to `signature`.
  void check(int spatial_rank, int64_t channels, ImageSignature& signature);

  Epilogue bind(const Operands& operands) const;

 private:
  ActivationAttributes activation_{"activation", "alpha", "beta"};
  StringAttribute residual_{"residual"}, residual_layout_{"residual_layout"};
  IntAttribute post_affine_{"post_affine"};

  Epilogue unbound_;
  int table_index_ = 0;
};

}  // namespace convpack
