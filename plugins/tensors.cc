#include "plugins/tensors.h"

#include "kernels/contract/require.h"

namespace convpack::trt {

std::optional<DataType> data_type(ElementType type) {
  if (type == ElementType::kFloat32) return DataType::kFloat32;
  if (type == ElementType::kFloat16) return DataType::kFloat16;
  if (type == ElementType::kBFloat16) return DataType::kBFloat16;
  if (type == ElementType::kInt8) return DataType::kInt8;
  if (type == ElementType::kUInt8) return DataType::kUInt8;
  return std::nullopt;
}

Format channels_last_format(ElementType type) {
  return type == ElementType::kFloat32 ? Format::kChannelsLast : Format::kChannelsLastBy8;
}

Shape shape_of(const Dims& dims) {
  require(dims.rank >= 0 && dims.rank <= kMaxRank, "a tensor has ", dims.rank, " axes");
  Shape shape;
  shape.rank = dims.rank;
  std::copy_n(dims.sizes, dims.rank, shape.dims.begin());
  require(std::all_of(dims.sizes, dims.sizes + dims.rank, [](int64_t size) { return size >= 0; }),
          "a tensor has the shape ", shape);
  return shape;
}

Tensor tensor_of(const void* data, const Dims& dims, Format format) {
  Tensor tensor = Tensor::contiguous(data, shape_of(dims));
  if (format == Format::kLinear) return tensor;
  require(dims.rank == 4 && (format == Format::kChannelsLast || format == Format::kChannelsLastBy8),
          "a tensor has a format that was not agreed");
  const int64_t pixel =
      round_up<int64_t>(dims.sizes[1], format == Format::kChannelsLastBy8 ? 8 : 1);
  tensor.strides = {dims.sizes[2] * dims.sizes[3] * pixel, 1, dims.sizes[3] * pixel, pixel};
  return tensor;
}

ShapeExpression express(const std::vector<OutputAxis>& axes, const ShapeExpression* inputs,
                        int input_count, ExpressionFactory& factory) {
  const auto size_at = [&](OutputAxis::Source source) {
    require(source.input < input_count && source.axis < inputs[source.input].rank, "input ",
            source.input, " is missing, or has too few axes");
    return inputs[source.input].sizes[source.axis];
  };
  ShapeExpression shape{static_cast<int32_t>(axes.size()), {}};
  for (size_t i = 0; i < axes.size(); ++i) {
    const Extent& extent = axes[i].extent;
    const SizeExpression* size = nullptr;
    // Steps that change nothing are left out, so that TensorRT can see which sizes are equal.
    const auto apply = [&](Arithmetic step, int64_t operand, int64_t neutral) {
      if (operand != neutral) size = factory.combine(step, *size, *factory.constant(operand));
    };
    if (extent.multiplier == 0) {
      size = factory.constant(extent(0));
    } else {
      size = size_at(axes[i].source);
      apply(Arithmetic::kProduct, extent.multiplier, 1);
      apply(Arithmetic::kSum, extent.offset, 0);
      apply(Arithmetic::kFloorDivide, extent.divisor, 1);
      apply(Arithmetic::kMax, extent.minimum, 0);
    }
    if (axes[i].broadcasts_with) {
      size = factory.combine(Arithmetic::kMax, *size, *size_at(*axes[i].broadcasts_with));
    }
    shape.sizes[i] = size;
  }
  return shape;
}

}  // namespace convpack::trt
