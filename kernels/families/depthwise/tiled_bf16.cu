#include "kernels/families/depthwise/tiled.cuh"

namespace convpack::cuda {

template void launch_tiled_depthwise<__nv_bfloat16>(const ConvPlan&, const Convolution&,
                                                    const Queue&);

}  // namespace convpack::cuda
