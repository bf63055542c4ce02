// The operators of the first release. They are frozen: each only turns its attributes into
// problems.
#pragma once

#include "kernels/operators/opset1/convolution_operator.h"

namespace convpack {

constexpr InputSlot kTableSlot{"table", InputSlot::kFloat32};
constexpr InputSlot kResidualSlot{"residual", InputSlot::kOwn, /*optional=*/true};

inline std::vector<InputSlot> convolution_inputs() {
  return {{"x"}, {"weights"}, kTableSlot, kResidualSlot};
}

OperatorType conv_bias_act_type();
OperatorType conv_transpose_bias_act_type();
OperatorType shift_conv_type();
OperatorType shift_type();
OperatorType batch_norm_act_type();
OperatorType window_pool_type();
OperatorType global_pool_type();
OperatorType magnify_type();
OperatorType fully_connected_type();
OperatorType concat_conv_type();
OperatorType norm_conv_type();
OperatorType gated_conv_type();
OperatorType squeeze_excite_type();
OperatorType expanded_depthwise_type();
OperatorType separable_conv_type();
OperatorType inverted_residual_type();
OperatorType conv_max_pool_type();
OperatorType quantized_conv_type();
OperatorType quantized_max_pool_type();
OperatorType volume_conv_type();
OperatorType training_batch_norm_type();
OperatorType integer_conv_type();
OperatorType integer_conv_to_float_type();
OperatorType integer_conv_transpose_type();
OperatorType integer_shift_conv_type();
OperatorType quantize_type();
OperatorType dequantize_type();
OperatorType integer_elementwise_type();
OperatorType integer_pool_type();
OperatorType integer_global_pool_type();

}  // namespace convpack
