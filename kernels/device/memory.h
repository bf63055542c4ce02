#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/device/queue.h"

namespace convpack {

// On a GPU, which must be the current one, or else on the host. It starts on a multiple of 256.
// Taking and freeing it is safe during a capture.
class Memory {
 public:
  // On the host it is full of NaNs, which shows a test any read of what was never written.
  Memory(int64_t bytes, const cuda::Device* device);

  // The bytes have arrived when this returns.
  Memory(const std::vector<char>& bytes, const cuda::Device* device);

  char* data() const { return data_.get(); }
  int64_t size() const { return size_; }

 private:
  std::shared_ptr<char> data_;
  int64_t size_;
};

// Keeps many constants in a few allocations, since the driver rounds a large one up to 2 MiB.
class Slabs {
 public:
  Slabs(int64_t expected_bytes, const cuda::Device* device)
      : expected_bytes_(expected_bytes), device_(device) {}

  // The bytes have arrived when this returns.
  const void* store(const std::vector<char>& bytes);

 private:
  int64_t expected_bytes_, room_ = 0;
  const cuda::Device* device_;
  char* next_ = nullptr;
  std::vector<Memory> slabs_;
  std::shared_ptr<CUstream_st> stream_;
};

}  // namespace convpack
