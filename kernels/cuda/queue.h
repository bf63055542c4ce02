#pragma once

#include <algorithm>
#include <string>

struct CUstream_st;

namespace convpack::cuda {

struct Device {
  // Clusters and dependent launches came with compute capability 9.0.
  bool is_hopper_or_later() const { return capability >= 90; }

  // As far as shared memory goes. The system takes 1 KiB of it for each block.
  int resident_blocks(int shared_bytes) const {
    return std::max(1, shared_bytes_per_multiprocessor / (shared_bytes + 1024));
  }

  int id;
  int capability;  // Of the code that runs on it.
  int multiprocessors;
  int shared_bytes_per_block;
  int shared_bytes_per_multiprocessor;
};

const Device& device_with_id(int id);

// Switches for tests and tuning. docs/development.md describes their variables.
struct Diagnostics {
  static Diagnostics from_environment();

  std::string preferred_kernel;
  bool log_kernels = false;
};

// Where and how an operator's kernels run.
struct Queue {
  const Device& device;
  CUstream_st* stream;
  bool allow_tf32;
  const Diagnostics& diagnostics;
};

// Makes a device current for the calling thread, until the scope ends.
class DeviceScope {
 public:
  explicit DeviceScope(int id);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int previous_ = 0;
  bool switched_ = false;
};

}  // namespace convpack::cuda
