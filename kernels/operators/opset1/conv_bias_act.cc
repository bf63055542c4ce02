#include "kernels/operators/opset1/epilogue_attributes.h"
#include "kernels/operators/opset1/filter_attributes.h"
#include "kernels/operators/opset1/operators.h"
#include "kernels/operators/opset1/window_attributes.h"

namespace convpack {
namespace {

class ConvBiasAct final : public ConvolutionOperator {
  void visit_own_attributes(AttributeVisitor& visit) override {
    filters_.visit(visit);
    window_.visit(visit);
    epilogue_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    ImageSignature signature;
    filters_.check(signature);
    window_.check_convolution(spatial_rank, signature);
    signature.constants.push_back({"weights", filters_.packed_shape(packed_length())});
    epilogue_.check(spatial_rank, filters_.filters(), signature);
    return signature;
  }

  void describe(const Operands& operands, const Use& use) const override {
    use({operands.type, operands.x, operands.constant(0), static_cast<int>(packed_length()),
         window_.bind(operands), filters_.groups(), epilogue_.bind(operands)});
  }

  int64_t packed_length() const { return filters_.packed_length(window_.declared().taps()); }

  FilterAttributes filters_;
  WindowAttributes window_;
  EpilogueAttributes epilogue_;
};

}  // namespace

OperatorType conv_bias_act_type() {
  return {"ConvBiasAct", convolution_inputs(), make_operator<ConvBiasAct>};
}

}  // namespace convpack
