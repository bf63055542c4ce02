#include "kernels/contract/epilogue_attributes.h"
#include "kernels/contract/filter_attributes.h"
#include "kernels/contract/window_attributes.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cuda/kernels.h"
#include "kernels/operators/operators.h"

namespace convpack {
namespace {

class ConvBiasAct final : public ImageOperator {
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

  void launch(const Operands& operands, const cuda::Queue* queue) const override {
    const Convolution conv{operands.type,           operands.x,
                           operands.constant(0),    static_cast<int>(packed_length()),
                           window_.bind(operands),  filters_.groups(),
                           epilogue_.bind(operands)};
    queue ? cuda::convolve(conv, *queue) : cpu::convolve(conv);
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
