#include "kernels/operators/opset1/operators.h"
#include "kernels/operators/region.h"

namespace convpack {

const std::vector<OperatorType>& operator_types() {
  static const std::vector<OperatorType> types = {
      region_type(),
      conv_bias_act_type(),
      conv_transpose_bias_act_type(),
      shift_conv_type(),
      shift_type(),
      batch_norm_act_type(),
      window_pool_type(),
      global_pool_type(),
      magnify_type(),
      fully_connected_type(),
      concat_conv_type(),
      norm_conv_type(),
      gated_conv_type(),
      squeeze_excite_type(),
      expanded_depthwise_type(),
      separable_conv_type(),
      inverted_residual_type(),
      conv_max_pool_type(),
      quantized_conv_type(),
      quantized_max_pool_type(),
      volume_conv_type(),
      training_batch_norm_type(),
      integer_conv_type(),
      integer_conv_to_float_type(),
      integer_conv_transpose_type(),
      integer_shift_conv_type(),
      quantize_type(),
      dequantize_type(),
      integer_elementwise_type(),
      integer_pool_type(),
      integer_global_pool_type(),
  };
  return types;
}

}  // namespace convpack
