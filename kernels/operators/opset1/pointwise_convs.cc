// 1x1 convolutions that prepare their own input, and the one that has no image at all.
#include <numeric>

#include "kernels/operators/opset1/epilogue_attributes.h"
#include "kernels/operators/opset1/operators.h"

namespace convpack {
namespace {

class PointwiseConv : public ConvolutionOperator {
 protected:
  void visit_filters(AttributeVisitor& visit) {
    visit_each(visit, filters_);
    epilogue_.visit(visit);
  }

  void check_filters(int spatial_rank, int64_t channels, ImageSignature& signature) {
    const int filters = checked(filters_, 1);
    signature.extents[kC] = Extent::constant(filters);
    signature.constants.push_back(
        {"weights", {filters, round_up<int64_t>(channels, kFilterAlignment)}});
    epilogue_.check(spatial_rank, filters, signature);
  }

  Convolution plain(const Operands& operands, const Image& x) const {
    return {operands.type,
            x,
            operands.constant(0),
            round_up(x.c, kFilterAlignment),
            Window{},
            /*groups=*/1,
            epilogue_.bind(operands)};
  }

 private:
  IntAttribute filters_{"filters"};
  EpilogueAttributes epilogue_;
};

class FullyConnected final : public PointwiseConv {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, channels_);
    visit_filters(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    require(spatial_rank == 0, "attribute 'x_layout' must be NC");
    ImageSignature signature;
    signature.channels = checked(channels_, 1);
    check_filters(spatial_rank, channels_.value, signature);
    return signature;
  }

  void describe(const Operands& operands, const Use& use) const override {
    use(plain(operands, operands.x));
  }

  IntAttribute channels_{"channels"};
};

class GatedConv final : public PointwiseConv {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, channels_);
    visit_filters(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    ImageSignature signature;
    signature.needs_runs = true;
    signature.channels = checked_runs(channels_);
    signature.side_inputs.push_back({"gate", channels_.value, SideInput::kOnePixel});
    check_filters(spatial_rank, channels_.value, signature);
    return signature;
  }

  void describe(const Operands& operands, const Use& use) const override {
    Convolution conv = plain(operands, operands.x);
    const Variation gate = Gate{operands.side_inputs[0].data};
    conv.variation = &gate;
    use(conv);
  }

  IntAttribute channels_{"channels"};
};

// The names of the inputs that follow x: x1, x2 and so on.
const char* part_name(int index) {
  static const auto& names = *[] {
    auto* all = new std::vector<std::string>;
    for (int i = 0; i < Join::kMaxInputs; ++i) all->push_back("x" + std::to_string(i));
    return all;
  }();
  return names[index].c_str();
}

// With a norm it has no strides.
template <bool HasNorm>
class JoinedConv final : public PointwiseConv {
  void visit_own_attributes(AttributeVisitor& visit) override {
    visit_each(visit, parts_);
    if (!HasNorm) visit_each(visit, last_strides_);
    visit_filters(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    const std::vector<int64_t>& parts = parts_.value;
    const int count =
        checked({parts_.name, int64_t(parts.size())}, HasNorm ? 1 : 2, Join::kMaxInputs);
    ImageSignature signature;
    signature.needs_runs = true;
    signature.channels = checked_runs({parts_.name, parts[0]});
    for (int i = 1; i < count; ++i) {
      signature.side_inputs.push_back({part_name(i), checked_runs({parts_.name, parts[i]})});
    }
    if (!HasNorm) {
      const std::vector<int> strides = checked(last_strides_, 2, 1);
      last_window_ = {{1, strides[0]}, {1, strides[1]}};
      signature.side_inputs.back().strides = {strides[0], strides[1]};
    }
    channels_ = checked({parts_.name, std::accumulate(parts.begin(), parts.end(), int64_t{0})}, 1);
    check_filters(spatial_rank, channels_, signature);
    if (HasNorm) signature.constants.push_back({"norm_table", {2, channels_}});
    return signature;
  }

  void describe(const Operands& operands, const Use& use) const override {
    Join join{{operands.x},
              last_window_,
              HasNorm ? static_cast<const float*>(operands.constant(2)) : nullptr};
    join.inputs.insert(join.inputs.end(), operands.side_inputs.begin(), operands.side_inputs.end());
    Image joined = operands.x;
    joined.c = channels_;
    Convolution conv = plain(operands, joined);
    const Variation variation = std::move(join);
    conv.variation = &variation;
    use(conv);
  }

  IntsAttribute parts_{"parts"}, last_strides_{"last_strides"};
  Window last_window_;
  int channels_ = 0;
};

std::vector<InputSlot> with_parts(std::vector<InputSlot> inputs) {
  for (int i = 1; i < Join::kMaxInputs; ++i)
    inputs.push_back({part_name(i), InputSlot::kOwn, /*optional=*/true});
  inputs.push_back(kResidualSlot);
  return inputs;
}

}  // namespace

OperatorType fully_connected_type() {
  return {"FullyConnected", convolution_inputs(), make_operator<FullyConnected>};
}

OperatorType gated_conv_type() {
  return {"GatedConv",
          {{"x"}, {"weights"}, kTableSlot, {"gate"}, kResidualSlot},
          make_operator<GatedConv>};
}

OperatorType concat_conv_type() {
  return {"ConcatConv", with_parts({{"x"}, {"weights"}, kTableSlot}),
          make_operator<JoinedConv<false>>};
}

OperatorType norm_conv_type() {
  return {"NormConv",
          with_parts({{"x"}, {"weights"}, kTableSlot, {"norm_table", InputSlot::kFloat32}}),
          make_operator<JoinedConv<true>>};
}

}  // namespace convpack
