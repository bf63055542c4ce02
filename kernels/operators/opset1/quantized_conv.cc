// The convolutions on integers.
#include "kernels/operators/opset1/operators.h"
#include "kernels/operators/opset1/requantization_attributes.h"
#include "kernels/operators/opset1/shift_conv_operator.h"
#include "kernels/operators/opset1/transposed_attributes.h"

namespace convpack {
namespace {

class WeightBits {
 public:
  void visit(AttributeVisitor& visit) { visit_each(visit, bits_); }

  // `depth` counts the weights of a filter.
  void check(int fewest, int64_t depth) const {
    constexpr int64_t kMaxDepth = 1 << 16;  // So many products of two bytes fit 32 bits.
    require(checked(bits_, fewest, 16) % 4 == 0 && bits_.value != 12, "attribute '", bits_.name,
            "' must be a power of two");
    require(bits_.value == 16 || depth <= kMaxDepth, "a filter may have ", kMaxDepth,
            " weights at most");
  }

  void check_type(DataType type) const {
    require((bits_.value == 16) == (bits_of(type) == 16), "attribute '", bits_.name,
            "' must be 16 for a 16-bit x, and only then");
  }

  bool is_packed() const { return bits_.value == 4; }
  int alignment() const { return bits_.value == 16 ? kFilterAlignment : kByteFilterAlignment; }

 private:
  IntAttribute bits_{"weight_bits", 8};
};

enum class Form { kBytes, kAnyBits, kToFloat };

template <Form Kind>
class IntegerConv final : public ConvolutionOperator {
  void visit_own_attributes(AttributeVisitor& visit) override {
    filters_.visit(visit);
    window_.visit(visit);
    requantization_.visit(visit);
    if (Kind != Form::kBytes) bits_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    ImageSignature signature;
    filters_.check(signature);
    window_.check_convolution(spatial_rank, signature);
    bits_.check(4, window_.taps() * *signature.channels / filters_.groups());
    const int64_t weights = packed_length() * filters_.filters();
    require(weights <= kMaxElements, "it has more than the limit of ", kMaxElements, " weights");
    signature.constants = {{"weights", bits_.is_packed() ? Shape{1, ceil_div<int64_t>(weights, 2)}
                                                         : filters_.packed_shape(packed_length())}};
    requantization_.check(spatial_rank, filters_.filters(), 1 + bits_.is_packed(), signature);
    if (Kind == Form::kToFloat) signature.y_type = DataType::kFloat32;
    return signature;
  }

  void describe(const Operands& operands, const Use& use) const override {
    bits_.check_type(operands.type);
    Convolution conv{operands.type,
                     operands.x,
                     operands.constant(0),
                     static_cast<int>(packed_length()),
                     window_.bind(operands),
                     filters_.groups(),
                     requantization_.bind(operands)};
    conv.epilogue.bytes.writes_floats = Kind == Form::kToFloat;
    if (bits_.is_packed())
      conv.epilogue.bytes.weight_zeros = conv.epilogue.bytes.bias + filters_.filters();
    use(conv);
  }

  int64_t packed_length() const {
    return filters_.packed_length(window_.taps(), bits_.alignment());
  }

  FilterAttributes filters_;
  WindowAttributes window_;
  RequantizationAttributes requantization_;
  WeightBits bits_;
};

// Each phase has its own share of the zero point, and so its own row of the bias.
class IntegerConvTranspose final : public ImageOperator {
  void visit_own_attributes(AttributeVisitor& visit) override {
    transposed_.visit(visit);
    requantization_.visit(visit);
    bits_.visit(visit);
  }

  ImageSignature check_attributes(int spatial_rank) override {
    ImageSignature signature;
    transposed_.check(spatial_rank, bits_.alignment(), signature);
    const FilterAttributes& filters = transposed_.filters();
    bits_.check(8, transposed_.taps() * *signature.channels / filters.groups());
    requantization_.check(spatial_rank, filters.filters(), transposed_.phases(), signature);
    return signature;
  }

  void launch(const Operands& operands, const cuda::Queue* queue) const override {
    bits_.check_type(operands.type);
    transposed_.for_each_phase(
        operands, requantization_.bind(operands), [&](Convolution conv, int phase) {
          conv.epilogue.bytes.bias += int64_t{phase} * operands.y.c * (conv.is_wide() ? 2 : 1);
          if (!transposed_.has_taps(phase)) conv.epilogue.bytes.x_zero_point = 0;
          convpack::launch(conv, queue);
        });
  }

  TransposedAttributes transposed_;
  RequantizationAttributes requantization_;
  WeightBits bits_;
};

class IntegerShiftConv final
    : public ShiftConvOperator<RequantizationAttributes, kByteFilterAlignment> {
  void check_finish(int spatial_rank, int filters, ImageSignature& signature) override {
    finish_.check(spatial_rank, filters, 1, signature);
  }
};

std::vector<InputSlot> integer_inputs() {
  return {{"x"},
          {"weights", InputSlot::kWeights},
          kTableSlot,
          {"bias", InputSlot::kSums},
          kResidualSlot};
}

}  // namespace

OperatorType quantized_conv_type() {
  return {"QuantizedConv", integer_inputs(), make_operator<IntegerConv<Form::kBytes>>, kByteTypes};
}

OperatorType integer_conv_type() {
  return {"IntegerConv", integer_inputs(), make_operator<IntegerConv<Form::kAnyBits>>,
          kIntegerTypes};
}

OperatorType integer_conv_to_float_type() {
  return {"IntegerConvToFloat", integer_inputs(), make_operator<IntegerConv<Form::kToFloat>>,
          kIntegerTypes, InputSlot::kFloat32};
}

OperatorType integer_conv_transpose_type() {
  return {"IntegerConvTranspose", integer_inputs(), make_operator<IntegerConvTranspose>,
          kIntegerTypes};
}

OperatorType integer_shift_conv_type() {
  return {"IntegerShiftConv", integer_inputs(), make_operator<IntegerShiftConv>, kByteTypes};
}

}  // namespace convpack
