// Between TensorRT's descriptions of tensors and the operators'.
#pragma once

#include <optional>

#include "kernels/operators/operator.h"
#include "plugins/abi.h"

namespace convpack::trt {

std::optional<DataType> data_type(ElementType type);
ElementType element_type(const convpack::Format& format);

// Channels-last memory under an NCHW shape, which spares TensorRT a reformat between layers.
Format channels_last_format(ElementType type);

Shape shape_of(const Dims& dims);
Tensor tensor_of(const void* data, const Dims& dims, Format format);

// The operator's output shapes, in TensorRT's own expressions.
void express_shapes(const Operator& op, const ShapeExpression* inputs, int input_count,
                    ShapeExpression* outputs, ExpressionFactory& factory);

}  // namespace convpack::trt
