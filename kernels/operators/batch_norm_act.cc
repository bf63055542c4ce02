#include "kernels/calls/calls.h"
#include "kernels/contract/epilogue_attributes.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cuda/kernels.h"
#include "kernels/operators/operators.h"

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
    calls::Context context(queue);
    if (Training) {
      norm.epilogue.table =
          calls::with_statistics(context, {operands.x, operands.type}, norm.epilogue.table,
                                 norm.epilogue.post_affine ? 4 : 2, epsilon_.value);
    }
    queue ? cuda::normalize(norm, *queue) : cpu::normalize(norm);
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
