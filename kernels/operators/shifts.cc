#include "kernels/contract/epilogue_attributes.h"
#include "kernels/contract/shift_attributes.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cuda/kernels.h"
#include "kernels/operators/operators.h"

namespace convpack {
namespace {

class Shift final : public ImageOperator {
  void visit_own_attributes(AttributeVisitor& visit) override { shift_.visit(visit); }

  ImageSignature check_attributes(int spatial_rank) override {
    ImageSignature signature;
    shift_.check(spatial_rank, signature);
    return signature;
  }

  void launch(const Operands& operands, const cuda::Queue* queue) const override {
    const Shifting shifting{operands.type, operands.x, operands.y, shift_.window(),
                            shift_.bind(operands.x)};
    queue ? cuda::shift(shifting, *queue) : cpu::shift(shifting);
  }

  ShiftAttributes shift_;
};

class ShiftConv final : public ConvolutionOperator {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, filters_);
    shift_.visit(visit);
    epilogue_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    ImageSignature signature;
    shift_.check(spatial_rank, signature);
    const int filters = checked(filters_, 1);
    signature.extents[kC] = Extent::constant(filters);
    signature.constants.push_back(
        {"weights", {filters, round_up<int64_t>(*signature.channels, kFilterAlignment)}});
    epilogue_.check(spatial_rank, filters, signature);
    return signature;
  }

  void describe(const Operands& operands, const Use& use) const override {
    const ShiftMap map = shift_.bind(operands.x);
    use({operands.type, operands.x, operands.constant(0), round_up(operands.x.c, kFilterAlignment),
         shift_.window(), /*groups=*/1, epilogue_.bind(operands), &map});
  }

  IntAttribute filters_{"filters"};
  ShiftAttributes shift_;
  EpilogueAttributes epilogue_;
};

}  // namespace

OperatorType shift_type() { return {"Shift", {{"x"}}, make_operator<Shift>}; }

OperatorType shift_conv_type() {
  return {"ShiftConv", convolution_inputs(), make_operator<ShiftConv>};
}

}  // namespace convpack
