#include "kernels/contract/epilogue_attributes.h"
#include "kernels/contract/window_attributes.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cuda/kernels.h"
#include "kernels/operators/operators.h"

namespace convpack {
namespace {

class ConvBiasAct final : public ImageOperator {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, channels_, filters_, group_);
    window_.visit(visit);
    epilogue_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    const int64_t channels = checked(channels_, 1), filters = checked(filters_, 1);
    const int64_t groups = checked(group_, 1);
    require(channels % groups == 0 && filters % groups == 0, "attribute '", group_.name, "' is ",
            groups, ", which does not divide ", channels, " channels and ", filters, " filters");

    ImageSignature signature;
    signature.channels = channels;
    signature.extents[kC] = Extent::constant(filters);
    window_.check(spatial_rank, /*ceil_mode=*/false, signature);
    const int64_t taps = window_.declared().taps();
    const int64_t filter_stride = round_up<int64_t>(taps * channels / groups, kFilterAlignment);
    signature.constants.push_back({"weights", is_depthwise(channels, groups)
                                                  ? Shape{taps, filters}
                                                  : Shape{filters, filter_stride}});
    epilogue_.check(spatial_rank, filters, signature);
    return signature;
  }

  void launch(const Operands& operands, const cuda::Queue* queue) const override {
    const Convolution conv{operands.type,
                           operands.x,
                           operands.constant(0),
                           window_.bind(operands),
                           static_cast<int>(group_.value),
                           epilogue_.bind(operands)};
    queue ? cuda::convolve(conv, *queue) : cpu::convolve(conv);
  }

  IntAttribute channels_{"channels"}, filters_{"filters"}, group_{"group"};
  WindowAttributes window_;
  EpilogueAttributes epilogue_;
};

}  // namespace

OperatorType conv_bias_act_type() {
  return {"ConvBiasAct",
          {{"x"},
           {"weights"},
           {"table", InputSlot::kFloat32},
           {"residual", InputSlot::kLikeOutput, /*optional=*/true}},
          make_operator<ConvBiasAct>};
}

}  // namespace convpack
