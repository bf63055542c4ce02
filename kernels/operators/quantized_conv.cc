#include "kernels/contract/filter_attributes.h"
#include "kernels/contract/inner_layer_attributes.h"
#include "kernels/contract/window_attributes.h"
#include "kernels/operators/operators.h"

namespace convpack {
namespace {

// So many products of two bytes fit 32 bits.
constexpr int64_t kMaxDepth = 1 << 16;

float checked_scale(const FloatAttribute& scale, bool allow_zero = false) {
  const bool usable =
      scale.value > 0 && std::isnormal(scale.value) && std::isnormal(1 / scale.value);
  require(usable || (allow_zero && scale.value == 0), "attribute '", scale.name, "' holds ",
          scale.value, ", but must be a positive number");
  return scale.value;
}

class QuantizedConv final : public ConvolutionOperator {
  void visit_own_attributes(AttributeVisitor& visit) override {
    filters_.visit(visit);
    window_.visit(visit);
    activation_attributes_.visit(visit);
    visit_each(visit, x_zero_point_, inner_scale_, inner_min_, inner_max_, residual_,
               residual_layout_, residual_scale_, residual_zero_point_, y_scale_, y_zero_point_);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    ImageSignature signature;
    filters_.check(signature);
    window_.check_convolution(spatial_rank, signature);
    require(
        int64_t{window_.declared().taps()} * *signature.channels / filters_.groups() <= kMaxDepth,
        "a filter may have ", kMaxDepth, " weights at most");
    signature.constants = {{"weights", filters_.packed_shape(packed_length())},
                           {"table", {2, filters_.filters()}},
                           {"bias", {1, filters_.filters()}}};
    activation_ = activation_attributes_.check();
    checked_scale(inner_scale_, /*allow_zero=*/true), checked_scale(residual_scale_),
        checked_scale(y_scale_);
    checked(inner_min_, -255, 0), checked(inner_max_, 0, 255);
    if (checked_choice<bool>(residual_, {{"none", false}, {"before", true}})) {
      signature.residual = Layout(residual_layout_);
      require(signature.residual->spatial_rank() == spatial_rank, "attribute '",
              residual_layout_.name, "' names other axes than the output has");
    }
    return signature;
  }

  Requantization requantization(const Operands& operands) const {
    const int lowest = operands.type == DataType::kInt8 ? -128 : 0, highest = lowest + 255;
    const auto made_unsigned = [&](const IntAttribute& zero) {
      return checked(zero, lowest, highest) - lowest;
    };
    return {static_cast<const int*>(operands.constant(2)),
            -lowest,
            checked(x_zero_point_, lowest, highest),
            inner_scale_.value,
            static_cast<float>(inner_min_.value),
            static_cast<float>(inner_max_.value),
            residual_scale_.value,
            1 / y_scale_.value,
            Requantization::kRounder + made_unsigned(residual_zero_point_),
            Requantization::kRounder - made_unsigned(y_zero_point_)};
  }

  void describe(const Operands& operands, const Use& use) const override {
    const Epilogue epilogue{operands.y,
                            operands.residual,
                            static_cast<const float*>(operands.constant(1)),
                            activation_,
                            residual_.value == "none" ? Residual::kNone : Residual::kBefore,
                            /*post_affine=*/false,
                            requantization(operands)};
    use({operands.type, operands.x, operands.constant(0), static_cast<int>(packed_length()),
         window_.bind(operands), filters_.groups(), epilogue});
  }

  int64_t packed_length() const {
    return filters_.packed_length(window_.declared().taps(), kByteFilterAlignment);
  }

  FilterAttributes filters_;
  WindowAttributes window_;
  ActivationAttributes activation_attributes_{"activation", "alpha", "beta"};
  IntAttribute x_zero_point_{"x_zero_point"}, inner_min_{"inner_min"}, inner_max_{"inner_max"};
  IntAttribute residual_zero_point_{"residual_zero_point"}, y_zero_point_{"y_zero_point"};
  FloatAttribute inner_scale_{"inner_scale"}, residual_scale_{"residual_scale"},
      y_scale_{"y_scale"};
  StringAttribute residual_{"residual"}, residual_layout_{"residual_layout"};
  Activation activation_;
};

}  // namespace

OperatorType quantized_conv_type() {
  return {"QuantizedConv",
          {{"x"},
           {"weights", InputSlot::kInt8},
           kTableSlot,
           {"bias", InputSlot::kInt32},
           kResidualSlot},
          make_operator<QuantizedConv>,
          kByteTypes};
}

}  // namespace convpack
