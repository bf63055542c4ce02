#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

struct CUstream_st;

namespace convpack::cuda {

struct Device {
  bool has_tf32() const { return capability >= 80; }

  // Without asynchronous copies, a deeper pipeline would hide nothing.
  int pipeline_stages(int wanted) const { return capability >= 80 ? wanted : 2; }

  // As far as shared memory goes. The system takes 1 KiB of it for each block.
  int resident_blocks(int shared_bytes) const {
    return std::max(1, shared_bytes_per_multiprocessor / (shared_bytes + 1024));
  }

  int id;
  int capability;  // For which the code that runs on it was written. It may be below the GPU's.
  bool has_wgmma;
  bool starts_early;  // Whether a kernel can start while the one before it still runs.
  int largest_cluster;
  int multiprocessors;
  int shared_bytes_per_block;
  int shared_bytes_per_multiprocessor;
  int64_t l2_bytes;
  std::string name;
};

// Of the GPUs that this build has code for.
int oldest_capability();

const Device& device_with_id(int id);
const Device& current_device();

// A large GPU of each kind, from the newest, for choices that are made without one.
const std::vector<Device>& nominal_devices();

// cuDNN, cuBLAS and TensorRT obey NVIDIA_TF32_OVERRIDE, so users expect it to cover a whole model.
bool environment_allows_tf32();

class Tuning;

// What overrides the cost model. docs/development.md describes the variables.
struct KernelChoice {
  // A look at the tuning file can take longer than a launch. So a caller that asks for each launch
  // may have what its thread saw within the last second.
  enum Age { kFresh, kRecent };
  static KernelChoice from_environment(Age tuning_age = kFresh);

  // Each is ignored where it names no kernel that applies.
  int tactic = 0;
  std::string preferred_kernel;
  std::shared_ptr<const Tuning> tuning;

  bool log_kernels = false;
  std::string survey_file;
  int survey_candidates = 0;
  std::string without;  // Names of what the planner must do without.
};

// Where and how an operator's kernels run.
struct Queue {
  const Device& device;
  CUstream_st* stream;
  bool allow_tf32;
  const KernelChoice& choice;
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
