#include "kernels/operators/opset1/transposed_attributes.h"

namespace convpack {

void TransposedAttributes::visit(AttributeVisitor& visit) {
  filters_.visit(visit);
  window_.visit(visit);
  visit_each(visit, output_padding_);
}

void TransposedAttributes::check(int spatial_rank, int alignment, ImageSignature& signature) {
  filters_.check(signature);
  window_.check_transposed(spatial_rank, checked(output_padding_, spatial_rank, 0), signature);
  const auto& [h, w] = window_.declared();

  phases_.clear();
  packed_length_ = 0;
  for (int row = 0; row < h.stride; ++row) {
    for (int column = 0; column < w.stride; ++column) {
      Phase phase{{h, row}, {w, column}};
      if (!phase.has_taps()) phase.h.taps = phase.w.taps = 0;
      phases_.push_back({phase, phase.has_taps() ? packed_length_ : 0});
      packed_length_ += filters_.packed_length(phase.h.taps * phase.w.taps, alignment);
    }
  }
  signature.constants.push_back({"weights", filters_.packed_shape(packed_length_)});
}

void TransposedAttributes::for_each_phase(const Operands& operands, const Epilogue& epilogue,
                                          const std::function<void(Convolution, int)>& use) const {
  const Image& x = operands.x;
  const int64_t unit = (filters_.depthwise() ? filters_.filters() : 1) * size_of(operands.type);
  for (int number = 0; number < phases(); ++number) {
    const auto& [phase, weights_start] = phases_[number];
    Epilogue part = epilogue;
    part.y = phase.part_of(epilogue.y, epilogue.y, operands.type);
    part.residual = phase.part_of(epilogue.residual, epilogue.y, operands.type);
    if (part.y.pixels() == 0) continue;
    use({operands.type,
         x,
         static_cast<const char*>(operands.constant(0)) + weights_start * unit,
         static_cast<int>(packed_length_),
         {phase.h.window(x.h, part.y.h), phase.w.window(x.w, part.y.w)},
         filters_.groups(),
         part},
        number);
  }
}

}  // namespace convpack
