// A depthwise convolution together with the 1x1 layers around it.
#include "kernels/operators/opset1/epilogue_attributes.h"
#include "kernels/operators/opset1/operators.h"
#include "kernels/operators/opset1/window_attributes.h"

namespace convpack {
namespace {

constexpr InnerLayerAttributes::Names kExpansion{"expansion_activation", "expansion_alpha",
                                                 "expansion_beta", "expansion_weights",
                                                 "expansion_table"};
constexpr InnerLayerAttributes::Names kDepthwise{"depthwise_activation", "depthwise_alpha",
                                                 "depthwise_beta", "depthwise_weights",
                                                 "depthwise_table"};

template <bool Expands, bool Projects>
class Block final : public ConvolutionOperator {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, channels_, filters_);
    if (Expands && Projects) visit_each(visit, hidden_attribute_);
    if (Expands) expansion_.visit(visit);
    if (Projects) depthwise_.visit(visit);
    window_.visit(visit);
    epilogue_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    ImageSignature signature;
    signature.needs_runs = signature.writes_runs = true;
    const int channels =
        checked_runs(channels_, Expands ? DepthwiseBlock::kMaxExpandedChannels : kMaxAttribute);
    const int filters =
        checked_runs(filters_, Projects ? DepthwiseBlock::kMaxProjectedFilters : kMaxAttribute);
    hidden_ = !Expands ? channels : !Projects ? filters : checked_runs(hidden_attribute_);
    signature.channels = channels;
    signature.extents[kC] = Extent::constant(filters);

    window_.check_convolution(spatial_rank, signature);
    const auto& [h, w] = window_.declared();
    require(h.size == w.size && (w.size == 3 || w.size == 5) && h.stride == w.stride &&
                w.stride <= 2 && h.dilation == 1 && w.dilation == 1,
            "the window must be 3x3 or 5x5, with one stride of 1 or 2 and no dilation");
    const Shape depthwise_weights{window_.declared().taps(), hidden_};
    if (Expands) expansion_.check({hidden_, channels}, hidden_, signature);
    if (Projects) depthwise_.check(depthwise_weights, hidden_, signature);
    signature.constants.push_back(
        {"weights", Projects ? Shape{filters, hidden_} : depthwise_weights});
    epilogue_.check(spatial_rank, filters, signature);
    return signature;
  }

  void describe(const Operands& operands, const Use& use) const override {
    const void* last_weights = operands.constant(2 * (Expands + Projects));
    const DepthwiseBlock block{Expands ? expansion_.bind(operands) : InnerLayer{},
                               Projects ? depthwise_.bind(operands) : InnerLayer{},
                               Projects ? last_weights : nullptr};
    Convolution conv{operands.type,
                     operands.x,
                     Projects ? block.depthwise.weights : last_weights,
                     0,
                     window_.bind(operands),
                     hidden_,
                     epilogue_.bind(operands)};
    const Variation variation = block;
    conv.variation = &variation;
    use(conv);
  }

  IntAttribute channels_{"channels"}, hidden_attribute_{"hidden"}, filters_{"filters"};
  InnerLayerAttributes expansion_{kExpansion}, depthwise_{kDepthwise};
  WindowAttributes window_;
  EpilogueAttributes epilogue_;
  int hidden_ = 0;
};

template <bool Expands, bool Projects>
OperatorType block_type(const char* name) {
  std::vector<InputSlot> inputs = {{"x"}};
  const auto add_layer = [&](const char* weights, const char* table) {
    inputs.push_back({weights});
    inputs.push_back({table, InputSlot::kFloat32});
  };
  if (Expands) add_layer(kExpansion.weights, kExpansion.table);
  if (Projects) add_layer(kDepthwise.weights, kDepthwise.table);
  add_layer("weights", "table");
  inputs.push_back(kResidualSlot);
  return {name, inputs, make_operator<Block<Expands, Projects>>};
}

}  // namespace

OperatorType expanded_depthwise_type() { return block_type<true, false>("ExpandedDepthwise"); }
OperatorType separable_conv_type() { return block_type<false, true>("SeparableConv"); }
OperatorType inverted_residual_type() { return block_type<true, true>("InvertedResidual"); }

}  // namespace convpack
