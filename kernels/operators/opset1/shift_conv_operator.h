#pragma once

#include "kernels/operators/opset1/convolution_operator.h"
#include "kernels/problem/shift_attributes.h"

namespace convpack {

inline void check_shift(ShiftAttributes& shift, int spatial_rank, ImageSignature& signature) {
  require(spatial_rank == 2, "a shift needs a layout with two spatial axes");
  shift.check();
  signature.frames = shift.frames();
  signature.channels = shift.channels();
  signature.extents[kH] = shift.extent(shift.window().h);
  signature.extents[kW] = shift.extent(shift.window().w);
}

// A shift and a 1x1 convolution, whose filters are padded to `Alignment` elements.
template <class Finish, int Alignment>
class ShiftConvOperator : public ConvolutionOperator {
 protected:
  Finish finish_;

 private:
  virtual void check_finish(int spatial_rank, int filters, ImageSignature& signature) = 0;

  void visit_own_attributes(AttributeVisitor& visit) final {
    visit_each(visit, filters_);
    shift_.visit(visit);
    finish_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) final {
    ImageSignature signature;
    check_shift(shift_, spatial_rank, signature);
    const int filters = checked(filters_, 1);
    signature.extents[kC] = Extent::constant(filters);
    signature.constants = {
        {"weights", {filters, round_up<int64_t>(*signature.channels, Alignment)}}};
    check_finish(spatial_rank, filters, signature);
    return signature;
  }

  void describe(const Operands& operands, const Use& use) const final {
    const Variation map = shift_.bind(operands.x);
    use({operands.type, operands.x, operands.constant(0), round_up(operands.x.c, Alignment),
         shift_.window(), /*groups=*/1, finish_.bind(operands), &map});
  }

  IntAttribute filters_{"filters"};
  ShiftAttributes shift_;
};

}  // namespace convpack
