#include "kernels/operators/opset1/epilogue_attributes.h"
#include "kernels/operators/opset1/filter_attributes.h"
#include "kernels/operators/opset1/operators.h"
#include "kernels/operators/opset1/window_attributes.h"

namespace convpack {
namespace {

class VolumeConv final : public ConvolutionOperator {
  bool takes_volumes() const override { return true; }

  void visit_own_attributes(AttributeVisitor& visit) override {
    filters_.visit(visit);
    window_.visit(visit);
    epilogue_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    require(spatial_rank == 3, "it needs a layout with three spatial axes");
    ImageSignature signature;
    filters_.check(signature);
    window_.check_convolution(spatial_rank, signature);
    signature.constants.push_back(
        {"weights", filters_.packed_shape(filters_.packed_length(window_.taps()))});
    epilogue_.check(spatial_rank, filters_.filters(), signature);
    return signature;
  }

  void describe(const Operands& operands, const Use& use) const override {
    const Volume &x = operands.x, &y = operands.y, &residual = operands.residual;
    Variation variation = Planes{window_.bind_planes(operands), x.d, x.stride_d, Divisor(y.h)};
    Planes& planes = std::get<Planes>(variation);
    Convolution conv{
        operands.type,           x,
        operands.constant(0),    static_cast<int>(filters_.packed_length(window_.taps())),
        window_.bind(operands),  filters_.groups(),
        epilogue_.bind(operands)};
    conv.variation = &variation;
    const bool stacks_alike =
        residual.d * residual.h == 1 || (residual.d == y.d && residual.h == y.h);
    if (y.stacked() && residual.stacked() && stacks_alike) {
      conv.epilogue.y = *y.stacked(), conv.epilogue.residual = *residual.stacked();
      return use(conv);
    }
    for (int plane = 0; plane < y.d; ++plane, planes.window.pad_before -= planes.window.stride) {
      conv.epilogue.y = y.plane(plane, conv.type),
      conv.epilogue.residual = residual.plane(plane, conv.type);
      use(conv);
    }
  }

  FilterAttributes filters_;
  WindowAttributes window_;
  EpilogueAttributes epilogue_;
};

}  // namespace

OperatorType volume_conv_type() {
  return {"VolumeConv", convolution_inputs(), make_operator<VolumeConv>};
}

}  // namespace convpack
