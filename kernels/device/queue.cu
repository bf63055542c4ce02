#include "kernels/device/queue.h"

#include <cstdlib>
#include <map>
#include <mutex>

#include "kernels/device/driver.h"
#include "kernels/device/graph.h"
#include "kernels/families/support/sizes.h"

namespace convpack::cuda {
namespace {

// The driver chooses among this kernel's versions as it does among every other's.
__global__ void probe_kernel() {}

// For the largest blocks. A part of a GPU may have no room for the usual size.
int largest_cluster(int shared_bytes) {
  check(cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             shared_bytes));
  const cudaLaunchConfig_t config{dim3(1, kMaxSplits), dim3(1024), size_t(shared_bytes)};
  int most = 0, size = kMaxSplits;
  check(cudaOccupancyMaxPotentialClusterSize(&most, probe_kernel, &config));
  while (size > 1 && size > most) size /= 2;
  return size;
}

Device query_device(int id) {
  constexpr int kFirstDriverWithEarlyStartsInGraphs = 12030;
  const DeviceScope scope(id);
  const BesideCaptures beside;
  const auto query = [id](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, id));
    return value;
  };
  cudaFuncAttributes loaded;
  check(cudaFuncGetAttributes(&loaded, probe_kernel));
  const int code = loaded.ptxVersion;
  const Driver& driver = installed_driver();
  int shared_bytes = query(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  if (const char* limit = std::getenv("CONVPACK_SHARED_BYTES"))
    shared_bytes = std::min(shared_bytes, std::max(std::atoi(limit), kLeastSharedBytes));
  return {id,
          code,
          /*has_wgmma=*/code == 90 && driver.gpus.at(id).capability == 90,
          /*starts_early=*/code >= 90 && driver.cuda_version >= kFirstDriverWithEarlyStartsInGraphs,
          code >= 90 && query(cudaDevAttrClusterLaunch) ? largest_cluster(shared_bytes) : 1,
          query(cudaDevAttrMultiProcessorCount),
          shared_bytes,
          query(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          query(cudaDevAttrL2CacheSize),
          driver.gpus.at(id).name};
}

}  // namespace

int oldest_capability() { return std::min({__CUDA_ARCH_LIST__}) / 10; }

// A query makes a context, so a GPU that is never used is never asked.
const Device& device_with_id(int id) {
  static std::mutex mutex;
  static auto& devices = *new std::map<int, Device>;
  const std::lock_guard lock(mutex);
  auto found = devices.find(id);
  if (found == devices.end()) found = devices.emplace(id, query_device(id)).first;
  return found->second;
}

const Device& current_device() {
  int id = 0;
  check(cudaGetDevice(&id));
  return device_with_id(id);
}

DeviceScope::DeviceScope(int id) {
  check(cudaGetDevice(&previous_));
  switched_ = previous_ != id;
  if (switched_) check(cudaSetDevice(id));
}

DeviceScope::~DeviceScope() {
  if (switched_) cudaSetDevice(previous_);
}

}  // namespace convpack::cuda
