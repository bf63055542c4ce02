#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace convpack::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

}  // namespace convpack::cuda
