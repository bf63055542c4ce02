#include "kernels/families/depthwise/tiled.cuh"

namespace convpack::cuda {

// It serves int8 too.
template void launch_tiled_depthwise<uint8_t>(const ConvPlan&, const Convolution&, const Queue&);

}  // namespace convpack::cuda
