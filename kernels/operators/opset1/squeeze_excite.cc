#include "kernels/operators/opset1/inner_layer_attributes.h"
#include "kernels/operators/opset1/operators.h"

namespace convpack {
namespace {

constexpr InnerLayerAttributes::Names kSqueeze{"squeeze_activation", "squeeze_alpha",
                                               "squeeze_beta", "squeeze_weights", "squeeze_table"};
constexpr InnerLayerAttributes::Names kExcite{"activation", "alpha", "beta", "weights", "table"};

class SqueezeExcite final : public ImageOperator {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, channels_, hidden_);
    squeeze_.visit(visit);
    excite_.visit(visit);
  }

  ImageSignature check_attributes(int) override {
    ImageSignature signature;
    signature.needs_runs = true;
    const int channels = checked_runs(channels_, Excitation::kMaxChannels);
    const int hidden = checked(hidden_, 1, Excitation::kMaxChannels);
    signature.channels = channels;
    signature.extents[kH] = signature.extents[kW] = Extent::constant(1);
    squeeze_.check({hidden, channels}, hidden, signature);
    excite_.check({channels, round_up(hidden, kFilterAlignment)}, channels, signature);
    return signature;
  }

  void launch(const Operands& operands, const cuda::Queue* queue) const override {
    const Excitation excitation{operands.type,
                                operands.x,
                                operands.y,
                                static_cast<int>(hidden_.value),
                                squeeze_.bind(operands),
                                excite_.bind(operands)};
    convpack::launch(excitation, queue);
  }

  IntAttribute channels_{"channels"}, hidden_{"hidden"};
  InnerLayerAttributes squeeze_{kSqueeze}, excite_{kExcite};
};

}  // namespace

OperatorType squeeze_excite_type() {
  return {"SqueezeExcite",
          {{"x"},
           {kSqueeze.weights},
           {kSqueeze.table, InputSlot::kFloat32},
           {kExcite.weights},
           kTableSlot},
          make_operator<SqueezeExcite>};
}

}  // namespace convpack
