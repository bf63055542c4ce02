#include "kernels/contract/epilogue_attributes.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cuda/kernels.h"
#include "kernels/operators/operators.h"

namespace convpack {
namespace {

class BatchNormAct final : public ImageOperator {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, channels_);
    epilogue_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    ImageSignature signature;
    signature.channels = checked(channels_, 1);
    epilogue_.check(spatial_rank, channels_.value, signature);
    return signature;
  }

  void launch(const Operands& operands, const cuda::Queue* queue) const override {
    const Normalization norm{operands.type, operands.x, epilogue_.bind(operands)};
    queue ? cuda::normalize(norm, *queue) : cpu::normalize(norm);
  }

  IntAttribute channels_{"channels"};
  EpilogueAttributes epilogue_;
};

}  // namespace

OperatorType batch_norm_act_type() {
  return {"BatchNormAct", {{"x"}, kTableSlot, kResidualSlot}, make_operator<BatchNormAct>};
}

}  // namespace convpack
