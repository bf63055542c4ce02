#include "plugins/tensors.h"

#include "kernels/problem/require.h"

namespace convpack::trt {

namespace {

class Algebra final : public SizeAlgebra {
 public:
  explicit Algebra(ExpressionFactory& factory) : factory_(factory) {}

  Symbol constant(int64_t value) override { return factory_.constant(value); }

  Symbol combine(SizeOp op, Symbol a, Symbol b) override {
    constexpr Arithmetic kByOp[] = {
        Arithmetic::kSum, Arithmetic::kSubtract,    Arithmetic::kProduct, Arithmetic::kMin,
        Arithmetic::kMax, Arithmetic::kFloorDivide, Arithmetic::kLess};
    return factory_.combine(kByOp[int(op)], *static_cast<const SizeExpression*>(a),
                            *static_cast<const SizeExpression*>(b));
  }

 private:
  ExpressionFactory& factory_;
};

}  // namespace

ElementType element_type(const convpack::Format& format) {
  if (format.is_truth()) return ElementType::kBool;
  for (ElementType type : {ElementType::kFloat32, ElementType::kFloat16, ElementType::kBFloat16,
                           ElementType::kInt8, ElementType::kUInt8}) {
    if (data_type(type) == format.type) return type;
  }
  refuse("TensorRT passes no 16-bit integers to a plugin");
}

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

void express_shapes(const Operator& op, const ShapeExpression* inputs, int input_count,
                    ShapeExpression* outputs, ExpressionFactory& factory) {
  Algebra algebra(factory);
  std::vector<SymbolicShape> shapes(input_count);
  for (int i = 0; i < input_count; ++i) {
    require(inputs[i].rank <= kMaxRank, "a tensor has ", inputs[i].rank, " axes");
    for (int axis = 0; axis < inputs[i].rank; ++axis)
      shapes[i].emplace_back(algebra, inputs[i].sizes[axis]);
  }
  for (const SymbolicShape& shape : op.output_shapes(shapes)) {
    ShapeExpression& output = *outputs++ = {};
    for (Size size : shape)
      output.sizes[output.rank++] = static_cast<const SizeExpression*>(size.symbol(algebra));
  }
}

}  // namespace convpack::trt
