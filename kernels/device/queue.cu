#include "kernels/device/queue.h"

#include <vector>

#include "kernels/device/check.h"
#include "kernels/device/driver.h"

namespace convpack::cuda {
namespace {

// A build for older GPUs alone runs on newer ones too, but without their instructions.
int usable_capability(int capability) {
  int usable = 0;
  for (int built : {__CUDA_ARCH_LIST__}) {
    if (built / 10 <= capability) usable = built / 10;
  }
  return usable;
}

std::vector<Device> query_devices() {
  int count = 0;
  check(cudaGetDeviceCount(&count));
  std::vector<Device> devices;
  for (int id = 0; id < count; ++id) {
    const auto query = [id](cudaDeviceAttr attribute) {
      int value = 0;
      check(cudaDeviceGetAttribute(&value, attribute, id));
      return value;
    };
    const int capability =
        10 * query(cudaDevAttrComputeCapabilityMajor) + query(cudaDevAttrComputeCapabilityMinor);
    const int usable = usable_capability(capability);
    devices.push_back(
        {id, usable, capability == 90 && usable == 90, query(cudaDevAttrMultiProcessorCount),
         query(cudaDevAttrMaxSharedMemoryPerBlockOptin),
         query(cudaDevAttrMaxSharedMemoryPerMultiprocessor), installed_driver().gpus.at(id).name});
  }
  return devices;
}

}  // namespace

const Device& device_with_id(int id) {
  static const std::vector<Device> devices = query_devices();
  if (id < 0 || id >= static_cast<int>(devices.size())) check(cudaErrorInvalidDevice);
  return devices[id];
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
