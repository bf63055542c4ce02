#include "kernels/operators/operators.h"

namespace convpack {

const std::vector<OperatorType>& operator_types() {
  static const std::vector<OperatorType> types = {
      conv_bias_act_type(),  conv_transpose_bias_act_type(),
      shift_conv_type(),     shift_type(),
      batch_norm_act_type(), window_pool_type(),
      global_pool_type(),    magnify_type(),
  };
  return types;
}

}  // namespace convpack
