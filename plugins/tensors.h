// Between TensorRT's descriptions of tensors and the contract's.
#pragma once

#include <optional>

#include "kernels/contract/operator.h"
#include "plugins/abi.h"

namespace convpack::trt {

std::optional<DataType> data_type(ElementType type);

// Channels-last memory under an NCHW shape, which spares TensorRT a reformat between layers.
Format channels_last_format(ElementType type);

Shape shape_of(const Dims& dims);
Tensor tensor_of(const void* data, const Dims& dims, Format format);

ShapeExpression express(const std::vector<OutputAxis>& axes, const ShapeExpression* inputs,
                        int input_count, ExpressionFactory& factory);

}  // namespace convpack::trt
