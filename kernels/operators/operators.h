#pragma once

#include "kernels/contract/operator.h"

namespace convpack {

OperatorType conv_bias_act_type();
OperatorType batch_norm_act_type();
OperatorType window_pool_type();
OperatorType global_pool_type();

}  // namespace convpack
