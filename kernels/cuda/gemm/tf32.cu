#include "kernels/cuda/gemm/implicit_gemm.cuh"

namespace convpack::cuda {

template void launch_gemm<float, false>(const ConvPlan&, const Convolution&, const Queue&);

}  // namespace convpack::cuda
