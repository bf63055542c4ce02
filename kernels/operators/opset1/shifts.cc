#include "kernels/operators/opset1/epilogue_attributes.h"
#include "kernels/operators/opset1/operators.h"
#include "kernels/operators/opset1/shift_conv_operator.h"
#include "kernels/problem/shift_attributes.h"

namespace convpack {
namespace {

class Shift final : public ImageOperator {
  void visit_own_attributes(AttributeVisitor& visit) override { shift_.visit(visit); }

  ImageSignature check_attributes(int spatial_rank) override {
    ImageSignature signature;
    check_shift(shift_, spatial_rank, signature);
    return signature;
  }

  void launch(const Operands& operands, const cuda::Queue* queue) const override {
    const Shifting shifting{operands.type, operands.x, operands.y, shift_.window(),
                            shift_.bind(operands.x)};
    convpack::launch(shifting, queue);
  }

  ShiftAttributes shift_;
};

class ShiftConv final : public ShiftConvOperator<EpilogueAttributes, kFilterAlignment> {
  void check_finish(int spatial_rank, int filters, ImageSignature& signature) override {
    finish_.check(spatial_rank, filters, signature);
  }
};

}  // namespace

OperatorType shift_type() { return {"Shift", {{"x"}}, make_operator<Shift>}; }

OperatorType shift_conv_type() {
  return {"ShiftConv", convolution_inputs(), make_operator<ShiftConv>};
}

}  // namespace convpack
