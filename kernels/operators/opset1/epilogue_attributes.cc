#include "kernels/operators/opset1/epilogue_attributes.h"

namespace convpack {

void EpilogueAttributes::visit(AttributeVisitor& visit) {
  activation_.visit(visit);
  visit_each(visit, residual_, residual_layout_, post_affine_);
}

void EpilogueAttributes::check(int spatial_rank, int64_t channels, ImageSignature& signature) {
  unbound_.activation = activation_.check();
  unbound_.post_affine = checked_flag(post_affine_);
  unbound_.residual_place = checked_choice<Residual>(
      residual_,
      {{"none", Residual::kNone}, {"before", Residual::kBefore}, {"after", Residual::kAfter}});

  table_index_ = static_cast<int>(signature.constants.size());
  signature.constants.push_back({"table", {unbound_.post_affine ? 4 : 2, channels}});
  if (unbound_.residual_place != Residual::kNone)
    signature.residual = checked_residual_layout(residual_layout_, spatial_rank);
}

Epilogue EpilogueAttributes::bind(const Operands& operands) const {
  Epilogue epilogue = unbound_;
  epilogue.y = operands.y;
  epilogue.residual = operands.residual;
  epilogue.table = static_cast<const float*>(operands.constant(table_index_));
  return epilogue;
}

}  // namespace convpack
