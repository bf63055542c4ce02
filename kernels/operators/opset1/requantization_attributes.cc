#include "kernels/operators/opset1/requantization_attributes.h"

namespace convpack {
namespace {

void check_scale(const FloatAttribute& scale) {
  require(scale.value > 0 && std::isnormal(scale.value) && std::isnormal(1 / scale.value),
          "attribute '", scale.name, "' holds ", scale.value, ", but must be a positive number");
}

}  // namespace

void GridAttributes::check() const { check_scale(scale_); }

void RequantizationAttributes::visit(AttributeVisitor& visit) {
  activation_attributes_.visit(visit);
  visit_each(visit, x_zero_point_, inner_scale_, inner_min_, inner_max_, residual_,
             residual_layout_);
  residual_grid_.visit(visit);
  y_grid_.visit(visit);
}

void RequantizationAttributes::check(int spatial_rank, int64_t filters, int64_t bias_rows,
                                     ImageSignature& signature) {
  constexpr int kMostSteps = 65535;
  signature.constants.push_back({"table", {2, filters}});
  signature.constants.push_back({"bias", {bias_rows, filters}});
  activation_ = activation_attributes_.check();
  if (inner_scale_.value != 0) check_scale(inner_scale_);
  residual_grid_.check(), y_grid_.check();
  checked(inner_min_, -kMostSteps, 0), checked(inner_max_, 0, kMostSteps);
  if (checked_choice<bool>(residual_, {{"none", false}, {"before", true}}))
    signature.residual = checked_residual_layout(residual_layout_, spatial_rank);
}

Epilogue RequantizationAttributes::bind(const Operands& operands) const {
  const DataType type = operands.type;
  const int lowest = lowest_of(type);
  return {operands.y,
          operands.residual,
          static_cast<const float*>(operands.constant(1)),
          activation_,
          residual_.value == "none" ? Residual::kNone : Residual::kBefore,
          /*post_affine=*/false,
          {static_cast<const int*>(operands.constant(2)), -lowest,
           checked(x_zero_point_, lowest, highest_of(type)), /*edge_biases=*/nullptr,
           inner_scale_.value, static_cast<float>(inner_min_.value),
           static_cast<float>(inner_max_.value), residual_grid_.scale(), 1 / y_grid_.scale(),
           kRounder + (residual_grid_.zero_point(type) - lowest),
           kRounder - (y_grid_.zero_point(type) - lowest)}};
}

}  // namespace convpack
