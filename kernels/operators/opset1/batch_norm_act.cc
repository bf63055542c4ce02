#include "kernels/operators/opset1/epilogue_attributes.h"
#include "kernels/operators/opset1/operators.h"

namespace convpack {
namespace {

// In training, the statistics are the batch's own, and the table holds only what follows them.
template <bool Training>
class BatchNorm final : public ImageOperator {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, channels_);
    if (Training) visit_each(visit, epsilon_);
    epilogue_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    ImageSignature signature;
    signature.channels = checked(channels_, 1);
    epilogue_.check(spatial_rank, channels_.value, signature);
    signature.needs_whole_batch = Training;
    return signature;
  }

  void launch(const Operands& operands, const cuda::Queue* queue) const override {
    Normalization norm{operands.type, operands.x, epilogue_.bind(operands)};
    if (Training) norm.epsilon = epsilon_.value;
    convpack::launch(norm, queue);
  }

  IntAttribute channels_{"channels"};
  FloatAttribute epsilon_{"epsilon"};
  EpilogueAttributes epilogue_;
};

}  // namespace

OperatorType batch_norm_act_type() {
  return {"BatchNormAct", {{"x"}, kTableSlot, kResidualSlot}, make_operator<BatchNorm<false>>};
}

OperatorType training_batch_norm_type() {
  return {"TrainingBatchNorm", {{"x"}, kTableSlot, kResidualSlot}, make_operator<BatchNorm<true>>};
}

}  // namespace convpack
