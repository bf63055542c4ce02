#include "kernels/device/driver.h"

#include <cuda.h>
#include <dlfcn.h>

#include "kernels/device/queue.h"

namespace convpack::cuda {
namespace {

constexpr int kOldestCuda = CUDA_VERSION / 1000 * 1000;

template <class Function, class... Arguments>
bool call(void* library, const char* name, Arguments... arguments) {
  auto* function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr && function(arguments...) == CUDA_SUCCESS;
}

// Asks the driver itself, because the CUDA runtime will not talk to one that is too old.
Driver probe() {
  Driver driver;
  void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  int count = 0;
  if (library == nullptr ||
      !call<decltype(cuDriverGetVersion)>(library, "cuDriverGetVersion", &driver.cuda_version) ||
      !call<decltype(cuInit)>(library, "cuInit", 0u) ||
      !call<decltype(cuDeviceGetCount)>(library, "cuDeviceGetCount", &count)) {
    return driver;
  }
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    if (!call<decltype(cuDeviceGet)>(library, "cuDeviceGet", &device, ordinal)) continue;
    const auto query = [&](CUdevice_attribute attribute) {
      int value = 0;
      call<decltype(cuDeviceGetAttribute)>(library, "cuDeviceGetAttribute", &value, attribute,
                                           device);
      return value;
    };
    char name[256] = "";
    call<decltype(cuDeviceGetName)>(library, "cuDeviceGetName", name, int{sizeof name} - 1, device);
    driver.gpus.push_back({name, 10 * query(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                                     query(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)});
  }
  return driver;
}

}  // namespace

std::string Driver::obstacle() const {
  if (cuda_version > 0 && cuda_version < kOldestCuda) {
    return "the NVIDIA driver supports CUDA " + std::to_string(cuda_version / 1000) +
           ", but the kernels need CUDA " + std::to_string(kOldestCuda / 1000) +
           "; upgrade the driver";
  }
  for (const Gpu& gpu : gpus) {
    if (gpu.capability < oldest_capability()) {
      return gpu.name + " is sm_" + std::to_string(gpu.capability) +
             ", but this build of the kernels needs sm_" + std::to_string(oldest_capability()) +
             " or later; if there is a newer GPU, select it with CUDA_VISIBLE_DEVICES";
    }
  }
  return "";
}

const Driver& installed_driver() {
  static const Driver driver = probe();
  return driver;
}

}  // namespace convpack::cuda
