#pragma once

#include <cstdlib>
#include <memory>
#include <vector>

#include "kernels/device/queue.h"

namespace convpack::direct {

// Where one call runs, and its scratch memory, which lasts as long as its kernels do.
class Context {
 public:
  // Gives memory that is safe to use on the queue's stream, or null.
  using Allocator = void*(int64_t bytes);

  // With no queue, the call runs on the CPU. With no allocator, it takes from a pool of CUDA's.
  explicit Context(const cuda::Queue* queue, Allocator* allocator = nullptr)
      : queue(queue), allocator_(allocator) {}
  ~Context();
  Context(const Context&) = delete;

  // Memory to use up first, which starts on a multiple of 256 bytes.
  void lend(void* data, int64_t bytes) { lent_ = static_cast<char*>(data), lent_bytes_ = bytes; }

  void* take(int64_t bytes);
  void clear(void* data, int64_t bytes) const;

  const cuda::Queue* const queue;

 private:
  Allocator* allocator_;
  char* lent_ = nullptr;
  int64_t lent_bytes_ = 0;
  std::vector<void*> owned_;
};

}  // namespace convpack::direct
