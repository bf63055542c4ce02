#pragma once

#include <string>
#include <vector>

namespace convpack::cuda {

// What the installed driver says of the machine.
struct Driver {
  struct Gpu {
    std::string name;
    int capability;
  };

  // Why the kernels cannot run with this driver or on one of its GPUs; empty if they can,
  // or if there is no driver.
  std::string obstacle() const;

  int cuda_version = 0;  // As CUDA encodes it: 13000 is 13.0. It is 0 without a driver.
  std::vector<Gpu> gpus;
};

const Driver& installed_driver();

}  // namespace convpack::cuda
