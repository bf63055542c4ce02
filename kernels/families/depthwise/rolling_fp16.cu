#include "kernels/families/depthwise/rolling.cuh"

namespace convpack::cuda {

template void launch_rolling_depthwise<__half>(const ConvPlan&, const Convolution&, const Queue&);

}  // namespace convpack::cuda
