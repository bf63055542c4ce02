#include "kernels/operators/operators.h"

namespace convpack {

const std::vector<OperatorType>& operator_types() {
  static const std::vector<OperatorType> types = {
      conv_bias_act_type(),      conv_transpose_bias_act_type(),
      shift_conv_type(),         shift_type(),
      batch_norm_act_type(),     window_pool_type(),
      global_pool_type(),        magnify_type(),
      fully_connected_type(),    concat_conv_type(),
      norm_conv_type(),          gated_conv_type(),
      squeeze_excite_type(),     expanded_depthwise_type(),
      separable_conv_type(),     inverted_residual_type(),
      conv_max_pool_type(),      quantized_conv_type(),
      quantized_max_pool_type(),
  };
  return types;
}

}  // namespace convpack
