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

// To a GPU. It waits for the copy, and for no other work.
void upload(void* target, const std::vector<char>& bytes);

}  // namespace convpack
