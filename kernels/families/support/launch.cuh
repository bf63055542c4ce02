#pragma once

#include <atomic>

#include "kernels/device/check.h"
#include "kernels/device/queue.h"

namespace convpack::cuda {

// On Hopper a kernel starts while the one before it still runs, which hides its launch and its
// index arithmetic. So every kernel must call this before it reads or writes global memory.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Weights that no kernel writes can be loaded meanwhile.
__device__ __forceinline__ void wait_for_weights(bool are_constant) {
  if (!are_constant) wait_for_previous_kernel();
}

struct LaunchShape {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  int cluster_height = 1;
};

template <auto Kernel>
void allow_all_shared_memory(const Device& device) {
  // The limit is per kernel and device. Devices beyond the mask just set it each time.
  static std::atomic<uint64_t> allowed{0};
  const uint64_t bit = device.id < 64 ? uint64_t{1} << device.id : 0;
  if (allowed.load() & bit) return;
  check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device.shared_bytes_per_block));
  allowed |= bit;
}

template <auto Kernel, class Arguments>
void launch(const LaunchShape& shape, const Queue& queue, const Arguments& arguments) {
  if (shape.shared_bytes > 0) allow_all_shared_memory<Kernel>(queue.device);

  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (queue.device.starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_height > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {1, static_cast<unsigned>(shape.cluster_height), 1};
  }
  const cudaLaunchConfig_t config{shape.blocks, shape.threads, size_t(shape.shared_bytes),
                                  queue.stream, attributes,    count};
  check(cudaLaunchKernelEx(&config, Kernel, arguments));
}

}  // namespace convpack::cuda
