#pragma once

#include "kernels/contract/operator.h"

namespace convpack {

inline std::vector<InputSlot> convolution_inputs() {
  return {{"x"},
          {"weights"},
          {"table", InputSlot::kFloat32},
          {"residual", InputSlot::kLikeOutput, /*optional=*/true}};
}

OperatorType conv_bias_act_type();
OperatorType conv_transpose_bias_act_type();
OperatorType shift_conv_type();
OperatorType shift_type();
OperatorType batch_norm_act_type();
OperatorType window_pool_type();
OperatorType global_pool_type();
OperatorType magnify_type();

}  // namespace convpack
