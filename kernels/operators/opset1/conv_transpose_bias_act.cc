#include "kernels/operators/opset1/epilogue_attributes.h"
#include "kernels/operators/opset1/operators.h"
#include "kernels/operators/opset1/transposed_attributes.h"

namespace convpack {
namespace {

class ConvTransposeBiasAct final : public ImageOperator {
  void visit_own_attributes(AttributeVisitor& visit) override {
    transposed_.visit(visit);
    epilogue_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    ImageSignature signature;
    transposed_.check(spatial_rank, kFilterAlignment, signature);
    epilogue_.check(spatial_rank, transposed_.filters().filters(), signature);
    return signature;
  }

  void launch(const Operands& operands, const cuda::Queue* queue) const override {
    transposed_.for_each_phase(
        operands, epilogue_.bind(operands),
        [&](const Convolution& conv, int) { convpack::launch(conv, queue); });
  }

  TransposedAttributes transposed_;
  EpilogueAttributes epilogue_;
};

}  // namespace

OperatorType conv_transpose_bias_act_type() {
  return {"ConvTransposeBiasAct", convolution_inputs(), make_operator<ConvTransposeBiasAct>};
}

}  // namespace convpack
